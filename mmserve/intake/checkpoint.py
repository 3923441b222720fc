"""All that the front reads of a checkpoint: everything but the weights."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mmserve.errors import StartupError
from mmserve.intake.prompt import PromptBuilder
from mmserve.intake.suggested_sampling import suggested_sampling
from mmserve.json_objects import read_object
from mmserve.models.loading.config import read_spec
from mmserve.models.loading.hub import commit_of, fetch, read_json
from mmserve.models.spec import ModelSpec
from mmserve.request import MAX_STOP_TOKENS
from mmserve.settings import Settings
from mmserve.text.call_opening import CallOpening
from mmserve.text.conversation import Variable
from mmserve.text.formats import hermes
from mmserve.text.formats.base import ToolFormat
from mmserve.text.formats.registry import THOUGHT_TAGS
from mmserve.text.named_templates import TEMPLATES
from mmserve.text.reasoning import ThoughtFormat, find_thought_format
from mmserve.text.template import ChatTemplate
from mmserve.text.template_choice import (
    find_template,
    find_tool_template,
    name_template,
    template_flag,
)
from mmserve.text.tokenizer import Tokenizer
from mmserve_vision.families.registry import Video

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tokenizer: Tokenizer
    prompts: PromptBuilder
    eos_ids: frozenset[int]
    suggested_sampling: dict[str, Any]
    """From generation_config.json, for chat requests that leave these out."""
    tool_format: ToolFormat | None
    """The format in which the model can be left to decide if it calls one."""
    call_opening: CallOpening | None
    thoughts: ThoughtFormat | None
    marker_ids: frozenset[int]
    commit: str | None
    """On the hub, unless the model is a folder."""


def read_checkpoint(settings: Settings) -> Checkpoint:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each text has a thread already
    folder, commit = _fetch_model(settings)
    spec = read_spec(settings, folder)
    marker = spec.vision.marker if spec.vision else None
    tokenless = spec.video.marker if spec.video and not spec.video.has_token else None
    other = settings.tokenizer_path if settings.tokenizer_path != settings.model_path else None
    tokenizer = Tokenizer(fetch(other) if other else folder, marker, tokenless)
    spare_rows = tuple(sorted(set(range(spec.decoder.vocab_size)) - tokenizer.ids))
    spec = msgspec.structs.replace(spec, spare_rows=spare_rows, video=_spelt(spec.video, tokenizer))
    if spec.task == "rerank":
        spec = msgspec.structs.replace(spec, verdict_ids=_verdict_ids(spec, tokenizer))
    flag = template_flag(settings.chat_template, spec, folder, tokenizer)
    name = name_template(flag, spec, folder, tokenizer)
    if name and not flag:
        log.info("Chats take the template %s. --chat-template chooses another.", name)
    generation = _generation_config(folder)
    eos = generation.get("eos_token_id")
    eos_ids = [*(eos if isinstance(eos, list) else [eos]), tokenizer.original.eos_token_id]
    eos_ids.append(tokenizer.find(TEMPLATES[name].end_of_turn) if name else None)
    usable = [id for id in eos_ids if id is not None and 0 <= id < spec.decoder.vocab_size]
    source = find_template(name or flag, folder, tokenizer)
    thoughts = find_thought_format(settings.reasoning_parser, source or "", tokenizer)
    template = ChatTemplate(
        source,
        tokenizer,
        spec.vision.placeholder if spec.vision else None,
        find_tool_template(name or flag, tokenizer),
        spec.video.marker if spec.video else None,
        reserved=[*map(tokenizer.token_name, usable), marker or ""],
        defaults=read_object(
            "--default-chat-template-kwargs",
            settings.default_chat_template_kwargs,
            dict[str, Variable],
        ),
        thoughts=thoughts.markers if thoughts else None,
        tool_parser=settings.tool_call_parser,
    )
    stops = tokenizer.ids_of(template.tool_format.stops)
    usable += [id for id in sorted(stops) if id < spec.decoder.vocab_size]
    # Qwen2.5-VL was trained on the tags, though its template has no tools at all.
    has_tags = hermes.CALL_START in tokenizer.specials and "tools" not in (source or "")
    knows_tools = template.has_tools or has_tags or settings.tool_call_parser != "auto"
    shown = tokenizer.ids_of(THOUGHT_TAGS if settings.reasoning_parser == "none" else ())
    return Checkpoint(
        spec=spec,
        tokenizer=tokenizer,
        prompts=PromptBuilder(spec, tokenizer, template),
        eos_ids=frozenset(usable[: MAX_STOP_TOKENS // 2]),
        suggested_sampling=suggested_sampling(settings, generation),
        tool_format=template.tool_format if knows_tools else None,
        call_opening=CallOpening(tokenizer, template.tool_format) if knows_tools else None,
        thoughts=thoughts,
        marker_ids=template.marker_ids - shown,
        commit=commit,
    )


def _verdict_ids(spec: ModelSpec, tokenizer: Tokenizer) -> tuple[int, int]:
    yes, no = spec.verdict_ids or (tokenizer.find("yes"), tokenizer.find("no"))
    if yes is None or no is None or not 0 <= min(yes, no) < max(yes, no) < spec.decoder.vocab_size:
        raise StartupError(f"a reranker needs tokens for yes and no, but they are {yes} and {no}")
    return yes, no


def _fetch_model(settings: Settings) -> tuple[Path, str | None]:
    name = settings.model_path
    folder = fetch(name, revision=settings.revision)
    if commit := commit_of(name, folder):
        log.info("Loading %s at commit %s.", name, commit)
    elif settings.revision:
        log.warning("--revision is ignored: %s is a folder", name)
    return folder, commit


def _generation_config(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json stands in for it, and then the language model's part."""
    if saved := read_json(folder / "generation_config.json"):
        return saved
    config = read_json(folder / "config.json")
    own = {name: value for name, value in config.items() if value is not None}
    return {"eos_token_id": (config.get("text_config") or {}).get("eos_token_id")} | own


def _spelt(video: Video | None, tokenizer: Tokenizer) -> Video | None:
    """None unless its tokens are special ones, which a user cannot type."""
    try:
        for token in (video.marker, *video.wrapper) if video else ():
            tokenizer.special_id(token)
    except StartupError as error:
        log.warning("Videos will be refused: %s", error)
        return None
    return video
