"""A random head for multi-token prediction: transformers' layer, in the published layout."""

import json
import shutil

import torch
from transformers.modeling_layers import MtpLayer

from tests.checkpoints.building import randomize
from tests.checkpoints.oracle import Oracle
from tests.models.loading.test_loading import change_tensors

TOKENS = [40, 41, 42, 43]
"""The only ones that the model says, so that a random head is often right."""

# From vLLM 0.36's qwen3_5_mtp.py and glm_ocr_mtp.py.
_QWEN = {
    "mtp_block": "mtp.layers.0",
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
}
_GLM = {name: f".{name}" for name in ("eh_proj", "enorm", "hnorm")}
_GLM |= {"mtp_block": "", "post_norm": ".shared_head.norm"}


def with_head(source, folder):
    """Saves a copy of a tiny model that has a head, and returns the head."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    decoder = Oracle(folder).model.get_decoder()
    is_glm = "glm" in decoder.config.model_type
    index = 0 if is_glm else decoder.config.layer_types.index("full_attention")
    head = MtpLayer(decoder.config, type(decoder.layers[0]), type(decoder.norm), index).eval()
    randomize(head.requires_grad_(False), seed=1)
    layer = f"model.language_model.layers.{len(decoder.layers)}"

    def change(saved):
        rows = saved["lm_head.weight"]
        pair = rows[TOKENS[:2]]
        rows.zero_()[TOKENS] = torch.cat([pair, -pair])
        for name, tensor in head.state_dict().items():
            part, rest = name.split(".", 1)
            saved[f"{layer + _GLM[part] if is_glm else _QWEN[part]}.{rest}"] = tensor.clone()
        for copy in ("embed_tokens", "shared_head.head") * is_glm:
            saved[f"{layer}.{copy}.weight"] = rows.clone()
        return saved

    change_tensors(folder, change)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {} if is_glm else {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return head


class Reference:
    """The drafts that the head gives along one answer, worked out with no cache."""

    @torch.inference_mode()
    def __init__(self, model, head, inputs, answer):
        self._model, self._head, self._decoder = model, head, model.get_decoder()

        def note(_, __, given, result):
            self._embedded, self._hidden = given["inputs_embeds"], result.last_hidden_state

        def note_angles(_, __, result):
            self._angles = result

        ids = torch.tensor([answer])
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], 1)
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * ids], 1)
        model.base_model.rope_deltas = None
        with (
            self._decoder.register_forward_hook(note, with_kwargs=True),
            self._decoder.rotary_emb.register_forward_hook(note_angles),
        ):
            model(**inputs)

    @torch.inference_mode()
    def drafts(self, position, count):
        """Those that follow the token at this position."""
        hidden, embedded = self._hidden[:, :position], self._embedded[:, 1 : position + 1]
        drafts = []
        for length in range(position, position + count):
            angles = tuple(each[:, :length] for each in self._angles)
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = self._head(embedded, hidden, angles, mask, None, None)[:, -1:]
            token = self._model.lm_head(last).argmax(-1)
            drafts.append(token.item())
            hidden = torch.cat([hidden, last], 1)
            embedded = torch.cat([embedded, self._decoder.embed_tokens(token)], 1)
        return drafts
