"""Every server option, stated once. The command line's flags are made from this record."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "MMSERVE_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE, "VLLM_API_KEY")
MIB = 1 << 20
MAX_LORA_RANK = 256
FAULT_FORMS = (
    "KIND:TOKEN_ID, KIND:sampler:TOKEN_ID, KIND:submit:TOKEN_ID, KIND:tower:WIDTH, "
    "KIND:decoder:WIDTH, KIND:upload:WIDTH, KIND:adapter:RANK or KIND:batch:ROWS"
)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(description: str, *aliases: str, **bounds: Any) -> Meta:
    return Meta(description=description, extra={"aliases": aliases}, **bounds)


class Settings(Struct, frozen=True, kw_only=True):
    # The model
    model_path: Annotated[str, _flag("a hub name or a folder", "--model")] = DEFAULT_MODEL
    revision: (
        Annotated[str, _flag("the model's branch, tag or commit on the hub (default: main)")] | None
    ) = None
    tokenizer_path: (
        Annotated[str, _flag("a hub name or a folder (default: the model's)")] | None
    ) = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _flag("dummy draws random weights")
    ] = "auto"
    task: Annotated[
        Literal["auto", "generate", "embed", "rerank", "pooling"],
        _flag(
            "what the model is for; auto and pooling go by the checkpoint's modules.json, "
            "and without one, generate and embed"
        ),
    ] = "auto"
    hf_overrides: Annotated[str, _flag("a JSON object of changes to config.json")] | None = None
    mm_processor_kwargs: (
        Annotated[str, _flag("a JSON object of changes to the image and video processors")] | None
    ) = None
    sampling_defaults: Annotated[
        Literal["model", "openai"],
        _flag("for what an OpenAI-style call leaves out; model is its generation_config.json"),
    ] = "model"
    override_generation_config: (
        Annotated[str, _flag("a JSON object of changes to those defaults")] | None
    ) = None
    chat_template: (
        Annotated[str, _flag("a Jinja file, or a name such as vicuna_v1.1 (default: the model's)")]
        | None
    ) = None
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "qwen", "qwen25", "qwen3_xml", "qwen3_coder", "gemma4"],
        _flag("how the model writes tool calls; auto goes by the chat template"),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "none", "qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "gemma4"],
        _flag("how the model marks its thought; auto goes by the chat template"),
    ] = "auto"
    default_chat_template_kwargs: (
        Annotated[str, _flag("a JSON object, for the chat_template_kwargs that a call leaves out")]
        | None
    ) = None
    served_model_name: (
        Annotated[str, _flag("the name that clients see (default: the model's path)")] | None
    ) = None
    served_model_aliases: Annotated[tuple[str, ...], _flag("further names for the model")] = ()
    weight_version: Annotated[str, _flag("a label that /generate repeats")] = "default"
    device: Annotated[
        str, _flag("auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "bfloat16", "float16", "half"],
        _flag("auto is float32 on a CPU, and usually the checkpoint's 16-bit type on a GPU"),
    ] = "auto"
    quantization: (
        Annotated[
            Literal["fp8", "awq", "gptq", "compressed-tensors"],
            _flag("fp8 quantises the language model as it loads; the others must match its files"),
        ]
        | None
    ) = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], _flag("auto follows --dtype")] = (
        "auto"
    )
    random_seed: Annotated[int, _flag("seeds the requests that bring no seed", ge=0)] | None = None
    min_pixels: (
        Annotated[
            int,
            _flag("untiled models enlarge smaller images (default: the model's)", ge=1, le=2**27),
        ]
        | None
    ) = None
    max_pixels: (
        Annotated[
            int,
            _flag("untiled models shrink larger images (default: the model's)", ge=1, le=2**27),
        ]
        | None
    ) = None

    # The address
    host: Annotated[str, _flag("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, _flag("the port; 0 picks a free one", ge=0, le=65535)] = 30000
    api_key: str | None = None
    api_keys: (
        Annotated[str, _flag("a TOML file of named keys, which says who is an admin")] | None
    ) = None
    allowed_origins: Annotated[
        tuple[str, ...], _flag("the origins whose pages may call the server (CORS), or *")
    ] = ()
    load_report: Annotated[
        Literal["sglang", "vllm"], _flag("the router that /get_load is formatted for")
    ] = "sglang"

    # The engine
    context_length: (
        Annotated[
            int, _flag("the most tokens in a prompt and its answer (default: the model's)", ge=2)
        ]
        | None
    ) = None
    chunked_prefill_size: (
        Annotated[
            int,
            _flag(
                "the most tokens in one step; on a GPU, choose a multiple of 256 "
                "(default: 512 on a CPU, by the model's size on a GPU)",
                ge=1,
            ),
        ]
        | None
    ) = None
    max_total_tokens: (
        Annotated[
            int,
            _flag(
                "the most tokens in the KV cache (default: what fits; on a CPU, "
                "at most 65,536 or one context)",
                ge=16,
            ),
        ]
        | None
    ) = None
    max_running_requests: Annotated[int, _flag("the most requests that run together", ge=1)] = 256
    mem_fraction_static: (
        Annotated[
            float,
            _flag("the server's share of memory (default: 0.9 on a GPU, 0.6 on a CPU)", gt=0, le=1),
        ]
        | None
    ) = None
    image_cache_tiles: (
        Annotated[
            int,
            _flag(
                "tiles whose features stay cached; for Qwen-VL, a tile is 256 tokens "
                "(default: 256)",
                ge=1,
            ),
        ]
        | None
    ) = None
    image_decoders: (
        Annotated[int, _flag("processes that decode images (default: one a core, 2 to 16)", ge=1)]
        | None
    ) = None
    video_decoders: (
        Annotated[
            int,
            _flag("processes that decode videos (default: a quarter of the cores, 2 to 8)", ge=1),
        ]
        | None
    ) = None
    disable_radix_cache: Annotated[bool, _flag("turns the prefix cache off", "--disable-radix")] = (
        False
    )
    disable_speculation: Annotated[bool, _flag("verifies no drafts: one token a step")] = False
    disable_cuda_graph: Annotated[
        bool,
        _flag(
            "turns all CUDA graphs off",
            *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
        ),
    ] = False

    # Several GPUs
    tp_size: Annotated[
        int,
        _flag(
            "GPUs that each hold a part of the model", "--tp", "--tensor-parallel-size", ge=1, le=16
        ),
    ] = 1
    dp_size: Annotated[
        int, _flag("replicas of the model", "--dp", "--data-parallel-size", ge=1, le=64)
    ] = 1

    # Adapters
    lora_paths: Annotated[
        tuple[str, ...], _flag("LoRA adapters, each a folder or a hub name: PATH or NAME=PATH")
    ] = ()
    lora_dir: Annotated[str, _flag("lets clients load the adapters in this folder")] | None = None
    max_loras_per_batch: Annotated[
        int, _flag("adapters on the device at once", "--max-device-loras", ge=1, le=256)
    ] = 8
    max_lora_rank: (
        Annotated[
            int,
            _flag(
                "the largest rank (default: that of --lora-paths; at least 64 with --lora-dir)",
                ge=1,
                le=MAX_LORA_RANK,
            ),
        ]
        | None
    ) = None
    lora_extras: Annotated[
        tuple[str, ...],
        _flag("makes room for dora, embed_tokens or lm_head, beyond what --lora-paths have"),
    ] = ()
    max_loaded_loras: Annotated[int, _flag("adapters in host memory", "--max-host-loras", ge=1)] = (
        256
    )

    # Image URLs and paths
    allowed_media_domains: Annotated[
        tuple[str, ...], _flag("the only hosts that image URLs may name: HOST or *.DOMAIN")
    ] = ()
    allow_private_media_hosts: Annotated[
        bool, _flag("fetches images from private and loopback addresses too")
    ] = False
    allowed_local_media_path: (
        Annotated[str, _flag("lets clients name the image files in this folder")] | None
    ) = None
    media_proxy: (
        Annotated[str, _flag("an HTTP proxy for downloads: http://[USER:PASSWORD@]HOST:PORT")]
        | None
    ) = None
    media_timeout: Annotated[
        float, _flag("seconds for each of a download's 3 tries", "--media-url-timeout", gt=0)
    ] = 10
    max_media_bytes: Annotated[int, _flag("the bytes of a download or a file", ge=1)] = 64 * MIB
    max_media_redirects: Annotated[int, _flag("the redirects of an image URL", ge=0)] = 5

    # Recovery
    no_standby: Annotated[
        bool, _flag("saves memory, but each new worker must load the weights")
    ] = False
    watchdog_timeout: Annotated[
        float, _flag("seconds without progress after which a worker is replaced", gt=0)
    ] = 30
    quarantine_seconds: Annotated[
        float, _flag("how long a request or a caller that killed workers is refused", ge=0)
    ] = 3600
    drain_timeout: Annotated[
        float, _flag("seconds that running requests get after SIGTERM", ge=0)
    ] = 25
    inject_fault: Annotated[tuple[str, ...], _flag(f"for drills: {FAULT_FORMS}")] = ()

    # The log and traces
    log_level: Annotated[
        Literal["debug", "info", "warning", "warn", "error", "critical"],
        _flag("the least level that is logged; a call's line is info, or warning for a 5xx"),
    ] = "info"
    log_format: Annotated[Literal["text", "json"], _flag("json is one object a line")] = "text"
    no_access_log: Annotated[bool, _flag("leaves out the line for each call")] = False
    otlp_traces_endpoint: (
        Annotated[str, _flag("the URL of an OpenTelemetry collector, which turns traces on")] | None
    ) = None

    # Limits
    max_body_bytes: Annotated[int, _flag("the bytes of a body", ge=1)] = 256 * MIB
    max_json_depth: Annotated[int, _flag("the nesting of a body", ge=1, le=200)] = 64
    max_json_values: Annotated[
        int, _flag("a body's commas and opening brackets, inside strings too", ge=1)
    ] = 5_000_000
    max_images_per_request: Annotated[int, _flag("the images of one prompt", ge=0)] = 64
    max_image_pixels: Annotated[int, _flag("the pixels of one image", ge=1)] = 128_000_000
    max_videos_per_request: Annotated[int, _flag("the videos of one prompt", ge=0)] = 8
    max_video_frames: Annotated[int, _flag("the frames taken from one video", ge=1)] = 768
    max_video_tokens: Annotated[
        int, _flag("the tokens of one video, also held to 7/8 of the context", ge=1)
    ] = 16384
    # Length costs nothing, but Qwen2.5-VL turns seconds into positions, which fp32 must hold.
    max_video_seconds: Annotated[int, _flag("the seconds of one video", ge=1, le=10**6)] = 10**6
    max_video_pixels: Annotated[
        int, _flag("the pixels of a video file's frame", ge=1, le=2**29)
    ] = 2**24
    max_batch_size: Annotated[int, _flag("the answers of one call: prompts times n", ge=1)] = 4096
    max_choices: Annotated[int, _flag("the largest n", ge=1)] = 128
    max_stop_strings: Annotated[int, _flag("the stop strings of one prompt", ge=0)] = 32
    max_stop_length: Annotated[int, _flag("the characters of a stop string", ge=1)] = 1024
    max_queued_requests: Annotated[int, _flag("live requests, running ones included", ge=1)] = 8192
    max_queued_bytes: Annotated[
        int, _flag("the bytes that live requests may come to hold", ge=1)
    ] = 4096 * MIB
    image_timeout: Annotated[float, _flag("seconds to decode one image", gt=0)] = 30
    video_timeout: Annotated[float, _flag("seconds to decode one video", gt=0)] = 60
    max_grammar_bytes: Annotated[int, _flag("the bytes of a schema or grammar", ge=1)] = MIB
    grammar_timeout: Annotated[
        float, _flag("seconds for a grammar's slow tokens in a call", gt=0)
    ] = 10
    client_timeout: Annotated[
        float, _flag("seconds for which a client may stall while it sends or reads", gt=0)
    ] = 60

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.model_name, *self.served_model_aliases

    @property
    def without_secrets(self) -> "Settings":
        """What a client or a child process may see."""
        proxy, collector = (
            url and re.sub(r"^(\w+://)?.*@", r"\1", url)
            for url in (self.media_proxy, self.otlp_traces_endpoint)
        )
        return structs.replace(
            self, api_key=None, api_keys=None, media_proxy=proxy, otlp_traces_endpoint=collector
        )

    @property
    def seats(self) -> int:
        """The workers that serve at once, each of which needs a device or a share of one."""
        return self.dp_size * self.tp_size
