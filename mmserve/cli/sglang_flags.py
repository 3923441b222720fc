"""SGLang's launch flags, old and new, that are no setting here. None is ignored in silence."""

import argparse
import sys
from typing import Any

_ALWAYS = "that is always on"
_NO_SUCH = "mmserve has no such feature"
_AUTOMATIC = "mmserve makes that choice itself"
_ONE_MACHINE = "a server uses one machine; run several behind a router"

# Each row has a reason, and the flags that it holds for.
IGNORED_SWITCHES = {
    "a checkpoint's own code is never run": ["--trust-remote-code"],
    "--lora-paths or --lora-dir turns adapters on": ["--enable-lora"],
    _ALWAYS: [
        *("--enable-metrics", "--enable-multimodal", "--enable-cache-report"),
        "--enable-mixed-chunk",
    ],
    _AUTOMATIC: [
        *("--disable-overlap-schedule", "--disable-cuda-graph-padding", "--skip-server-warmup"),
        *("--disable-flashinfer", "--disable-flashinfer-sampling"),
    ],
    _NO_SUCH: [
        *("--enable-torch-compile", "--enable-p2p-check", "--disable-custom-all-reduce"),
        *("--disable-regex-jump-forward", "--disable-disk-cache", "--log-requests"),
        "--show-time-cost",
    ],
}
IGNORED_OPTIONS = {
    _AUTOMATIC: [
        *("--attention-backend", "--mm-attention-backend", "--sampling-backend", "--lora-backend"),
        *("--schedule-policy", "--schedule-conservativeness", "--max-prefill-tokens"),
        *("--cuda-graph-max-bs", "--page-size", "--stream-interval", "--lora-target-modules"),
        "--grammar-backend",
    ],
    _NO_SUCH: [
        *("--log-level", "--log-level-http", "--nccl-port", "--additional-ports"),
        "--load-balance-method",
    ],
}
ONLY_VALUES = {
    ("1", "use --tp-size"): ["--pp-size"],
    ("1", _ONE_MACHINE): ["--nnodes"],
    ("0", _ONE_MACHINE): ["--node-rank"],
    ("0", "use --device cuda:N or CUDA_VISIBLE_DEVICES"): ["--base-gpu-id"],
    ("auto", "the fast tokenizer is always used"): ["--tokenizer-mode"],
}
REFUSED = {
    "a prompt is never cut to fit": ["--allow-auto-truncate"],
    "/generate's events are always cumulative": [
        *("--incremental-streaming-output", "--stream-output"),
    ],
    "in 16-bit types, another batch can flip a near tie": ["--enable-deterministic-inference"],
    "use --max-images-per-request": ["--limit-mm-data-per-request"],
    "download that revision, and give its folder to --model-path": ["--revision"],
    "edit a copy of the checkpoint's config.json": ["--json-model-override-args"],
    _NO_SUCH: [
        *("--is-embedding", "--skip-tokenizer-init", "--reasoning-parser", "--torchao-config"),
        *("--preferred-sampling-params", "--enable-custom-logit-processor"),
    ],
}


class _Ignored(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        print(f"mmserve: {flag} is ignored: {self.const}", file=sys.stderr)


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


class _OnlyValue(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        only, reason = self.const
        if values != only:
            parser.error(f"{flag} can only be {only}: {reason}")


def add_sglang_flags(parser: argparse.ArgumentParser) -> None:
    kinds: list[tuple[dict[Any, list[str]], type[argparse.Action], Any]] = [
        (IGNORED_SWITCHES, _Ignored, 0),
        (IGNORED_OPTIONS, _Ignored, "+"),
        (ONLY_VALUES, _OnlyValue, None),
        (REFUSED, _Refused, "*"),
    ]
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for table, action, values in kinds:
        for reason, flags in table.items():
            parser.add_argument(*flags, action=action, nargs=values, const=reason, **hidden)
