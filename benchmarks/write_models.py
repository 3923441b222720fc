"""Writes a model folder without weights for each file in shapes/, for `--load-format dummy`.

python -m benchmarks.write_models FOLDER
"""

import argparse
import json
from pathlib import Path
from string import Template
from typing import Any

import msgspec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPES = Path(__file__).with_name("shapes")

_START, _END = "<s>", "</s>"
_ENDS = {"bos_token_id": 256, "eos_token_id": 257}
_TEMPLATE = Template("""\
{%- for turn in messages -%}
  {{- turn.role.upper() ~ ": " -}}
  {%- if turn.content is string -%}
    {{- turn.content -}}
  {%- else -%}
    {%- for part in turn.content -%}
      {{- part.text if part.type == "text" else $image_text -}}
    {%- endfor -%}
  {%- endif -%}
  {{- " " -}}
{%- endfor -%}
{{- "ASSISTANT:" if add_generation_prompt else "" -}}
""")


class Shape(msgspec.Struct, forbid_unknown_fields=True):
    special_tokens: list[str]
    """Their ids count from 258, after the 256 bytes and the two ends of a text."""
    image_text: str
    """What stands for an image in a prompt."""
    files: dict[str, dict[str, Any]]
    """The content of each JSON file, by its stem."""


def read_shape(name: str) -> Shape:
    return msgspec.toml.decode((SHAPES / f"{name}.toml").read_bytes(), type=Shape)


def write_model(shape: Shape, folder: Path) -> None:
    config: dict[str, Any] = shape.files["config"] | {"torch_dtype": "bfloat16"}
    if "text_config" in config:
        language = config["text_config"] = config["text_config"] | _ENDS
    else:
        language = config = config | _ENDS
    roles = {"bos_token": _START, "eos_token": _END, "pad_token": _END, "unk_token": _END}
    roles |= shape.files.get("tokenizer_config", {})
    files = shape.files | {
        "config": config,
        "generation_config": _ENDS,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **roles},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=2))
    template = _TEMPLATE.substitute(image_text=json.dumps(shape.image_text))
    (folder / "chat_template.jinja").write_text(template)
    _tokenizer(shape.special_tokens, language["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tokenizer(special_tokens: list[str], size: int) -> Tokenizer:
    """With no merges a byte is a token, so that prompts of one length cost the same."""
    special = [_START, _END, *special_tokens]
    meaningful = sorted(pre_tokenizers.ByteLevel.alphabet()) + special
    # Random weights may pick any id, and a client can time only a token that has text.
    ids = {f"Ġw{number}": number for number in range(len(meaningful), size)}
    ids |= {token: number for number, token in enumerate(meaningful)}
    tokenizer = Tokenizer(models.BPE(vocab=ids, merges=[]))
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description="Write models without weights.")
    parser.add_argument("folder", type=Path, help="gets a subfolder for each model")
    folder = parser.parse_args().folder
    for file in sorted(SHAPES.glob("*.toml")):
        write_model(read_shape(file.stem), folder / file.stem)
        print(folder / file.stem)


if __name__ == "__main__":
    main()
