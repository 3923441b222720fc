"""Every server option, stated once. The command line's flags are made from this record."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "MMSERVE_API_KEY"
MIB = 1 << 20
MAX_LORA_RANK = 256


def _flag(description: str, *aliases: str, **bounds: Any) -> Meta:
    return Meta(description=description, extra={"aliases": aliases}, **bounds)


class Settings(Struct, frozen=True, kw_only=True):
    # The model
    model_path: Annotated[str, _flag("a hub name or a folder", "--model")] = DEFAULT_MODEL
    tokenizer_path: Annotated[str, _flag("the tokenizer, if it is not the model's own")] | None = (
        None
    )
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _flag("dummy draws random weights")
    ] = "auto"
    chat_template: Annotated[str, _flag("a Jinja file, or a name such as vicuna_v1.1")] | None = (
        None
    )
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "qwen", "qwen25"],
        _flag("auto goes by the chat template; the others say that the model writes <tool_call>"),
    ] = "auto"
    served_model_name: Annotated[str, _flag("the name in /v1/models and in replies")] | None = None
    weight_version: Annotated[str, _flag("a label that /generate repeats")] = "default"
    device: Annotated[
        str, _flag("auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "bfloat16", "float16", "half"],
        _flag("auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU"),
    ] = "auto"
    quantization: Annotated[Literal["fp8"], _flag("quantise the decoder as it loads")] | None = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"], _flag("auto is --dtype; fp8 takes a byte a number")
    ] = "auto"
    random_seed: Annotated[int, _flag("seeds the requests that bring no seed", ge=0)] | None = None
    min_pixels: (
        Annotated[int, _flag("Qwen-VL: smaller images are enlarged", ge=1, le=2**27)] | None
    ) = None
    max_pixels: (
        Annotated[int, _flag("Qwen-VL: larger images are shrunk", ge=1, le=2**27)] | None
    ) = None

    # The address
    host: Annotated[str, _flag("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, _flag("the port; 0 picks a free one", ge=0, le=65535)] = 30000
    api_key: str | None = None
    allowed_origins: Annotated[
        tuple[str, ...], _flag("the origins whose pages may call the server (CORS), or *")
    ] = ()
    load_report: Annotated[
        Literal["sglang", "vllm"], _flag("the router whose shape /get_load has")
    ] = "sglang"

    # The engine
    context_length: Annotated[int, _flag("most tokens of prompt and answer", ge=2)] | None = None
    chunked_prefill_size: (
        Annotated[int, _flag("most tokens in one step; by default it suits the model", ge=1)] | None
    ) = None
    max_total_tokens: Annotated[int, _flag("most tokens in the KV cache", ge=16)] | None = None
    max_running_requests: Annotated[int, _flag("most requests that run together", ge=1)] = 256
    mem_fraction_static: (
        Annotated[
            float, _flag("the server's share of memory: 0.9 of a GPU, 0.6 on a CPU", gt=0, le=1)
        ]
        | None
    ) = None
    image_cache_tiles: (
        Annotated[int, _flag("tiles whose features stay cached; 256 if they fit", ge=1)] | None
    ) = None
    image_decoders: Annotated[int, _flag("processes that decode images", ge=1)] | None = None
    video_decoders: Annotated[int, _flag("processes that decode videos", ge=1)] | None = None
    disable_radix_cache: Annotated[bool, _flag("reuse no prefix", "--disable-radix")] = False
    disable_cuda_graph: Annotated[
        bool,
        _flag(
            "launch every kernel from Python",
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
            int, _flag("the largest rank; by default that of the adapters", ge=1, le=MAX_LORA_RANK)
        ]
        | None
    ) = None
    max_loaded_loras: Annotated[int, _flag("adapters in host memory", "--max-host-loras", ge=1)] = (
        256
    )

    # Image URLs and paths
    allowed_media_domains: Annotated[
        tuple[str, ...], _flag("the only hosts that image URLs may name: HOST or *.DOMAIN")
    ] = ()
    allow_private_media_hosts: Annotated[
        bool, _flag("fetch images from private and loopback addresses too")
    ] = False
    allowed_local_media_path: (
        Annotated[str, _flag("lets clients name the image files in this folder")] | None
    ) = None
    media_timeout: Annotated[
        float, _flag("seconds to download one image", "--media-url-timeout", gt=0)
    ] = 10
    max_media_bytes: Annotated[int, _flag("the size of a download or a file", ge=1)] = 64 * MIB
    max_media_redirects: Annotated[int, _flag("the redirects of an image URL", ge=0)] = 5

    # Recovery
    no_standby: Annotated[bool, _flag("keep no spare worker; a new one loads the weights")] = False
    watchdog_timeout: Annotated[
        float, _flag("seconds without progress after which a worker is replaced", gt=0)
    ] = 30
    quarantine_seconds: Annotated[
        float, _flag("how long a request that killed workers is refused", ge=0)
    ] = 3600
    drain_timeout: Annotated[
        float, _flag("seconds that running requests get after SIGTERM", ge=0)
    ] = 25
    inject_fault: Annotated[
        tuple[str, ...],
        _flag(
            "for drills: KIND:TOKEN_ID, KIND:sampler:TOKEN_ID, KIND:tower:WIDTH, "
            "KIND:decoder:WIDTH or KIND:batch:ROWS"
        ),
    ] = ()

    # Limits
    max_body_bytes: Annotated[int, _flag("the size of a request's body", ge=1)] = 256 * MIB
    max_json_depth: Annotated[int, _flag("the nesting of a body", ge=1, le=200)] = 64
    max_json_values: Annotated[int, _flag("the values in a body", ge=1)] = 5_000_000
    max_images_per_request: Annotated[int, _flag("the images of one prompt", ge=0)] = 64
    max_image_pixels: Annotated[int, _flag("the pixels of one image", ge=1)] = 128_000_000
    max_videos_per_request: Annotated[int, _flag("the videos of one prompt", ge=0)] = 8
    max_video_frames: Annotated[int, _flag("the frames taken from one video", ge=1)] = 768
    max_video_tokens: Annotated[int, _flag("the tokens of one video", ge=1)] = 16384
    max_video_seconds: Annotated[int, _flag("the length of one video", ge=1, le=10**6)] = 600
    max_video_pixels: Annotated[
        int, _flag("the pixels of a video file's frame", ge=1, le=2**29)
    ] = 2**24
    max_batch_size: Annotated[int, _flag("the answers of one call: prompts times n", ge=1)] = 4096
    max_choices: Annotated[int, _flag("the largest n", ge=1)] = 128
    max_stop_strings: Annotated[int, _flag("the stop strings of one prompt", ge=0)] = 32
    max_stop_length: Annotated[int, _flag("the characters of a stop string", ge=1)] = 1024
    max_queued_requests: Annotated[int, _flag("live requests, running ones included", ge=1)] = 8192
    max_queued_bytes: Annotated[int, _flag("the memory that live requests hold", ge=1)] = 4096 * MIB
    image_timeout: Annotated[float, _flag("seconds to decode one image", gt=0)] = 30
    video_timeout: Annotated[float, _flag("seconds to decode one video", gt=0)] = 60
    max_grammar_bytes: Annotated[int, _flag("the size of a schema or grammar", ge=1)] = MIB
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
    def seats(self) -> int:
        """The workers that serve at once, each of which needs a device or a share of one."""
        return self.dp_size * self.tp_size
