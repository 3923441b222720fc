"""What vLLM's and SGLang's flags mean here. It holds only those that published commands use.

A flag that ends in = takes one value, one that ends in + several, and any other none.
"""

from mmserve.cli import foreign_values as values
from mmserve.cli.foreign_values import Translate, fixed, ignored, only, refused, renamed

_ONE_MACHINE = "a server uses one machine; run several behind a router"

# Where one of these is also our own flag, it reads more spellings of the value.
TRANSLATED: dict[str, Translate] = {
    "--tokenizer=": renamed("--tokenizer-path"),
    "--seed=": renamed("--random-seed"),
    "--max-model-len= --context-length=": values.context_length,
    "--max-num-batched-tokens= --chunked-prefill-size=": values.step_tokens,
    "--max-num-seqs=": renamed("--max-running-requests"),
    "--gpu-memory-utilization=": renamed("--mem-fraction-static"),
    "-tp= --tensor-parallel=": renamed("--tp-size"),
    "-dp=": renamed("--dp-size"),
    "--max-loras=": renamed("--max-loras-per-batch"),
    "--enforce-eager": fixed({"--disable-cuda-graph": True}),
    "--no-enforce-eager": fixed({"--disable-cuda-graph": None}),
    "--enable-prefix-caching": fixed({"--disable-radix-cache": None}),
    "--no-enable-prefix-caching": fixed({"--disable-radix-cache": True}),
    "--disable-uvicorn-access-log": fixed({"--no-access-log": True}),
    "--language-model-only --disable-multimodal": fixed(
        {"--max-images-per-request": "0", "--max-videos-per-request": "0"}, precedence=1
    ),
    "--limit-mm-per-prompt+ --limit-mm-data-per-request=": values.media_limits,
    "--media-io-kwargs=": values.media_reading,
    "--mm-processor-kwargs=": values.json_for("--mm-processor-kwargs"),
    "--hf-overrides= --json-model-override-args=": values.config_overrides,
    "--rope-scaling=": values.json_for("--hf-overrides", within="rope_scaling"),
    "--override-generation-config=": values.json_for("--override-generation-config"),
    "--default-chat-template-kwargs=": values.json_for("--default-chat-template-kwargs"),
    "--runner=": values.runner,
    "--is-embedding": lambda _: values.runner(["pooling"]),
    "--task= --convert=": values.task,
    "--generation-config=": values.generation_config,
    "--quantization= -q=": values.quantization,
    "--load-format=": values.load_format,
    "--served-model-name+": values.served_names,
    "--lora-modules+ --lora-paths+": values.adapters,
    "--allowed-origins+": values.origins,
    "--api-key+": values.api_key,
}

# Each of these changes only speed, memory or logs, and so does its --no- form.
TUNING: dict[str, Translate] = {
    """--async-scheduling --enable-chunked-prefill --disable-chunked-mm-input --skip-mm-profiling
    --mm-encoder-tp-mode= --mm-processor-cache-type= --mm-processor-cache-gb= --block-size=
    --compilation-config= --max-cudagraph-capture-size= --distributed-executor-backend=
    --swap-space= --max-cpu-loras= --model-loader-extra-config= --mm-max-concurrent-calls=
    --disable-overlap-schedule --disable-cuda-graph-padding --skip-server-warmup
    --disable-flashinfer --disable-flashinfer-sampling --disable-flashinfer-autotune
    --enable-piecewise-cuda-graph --disable-chunked-prefix-cache --disable-hybrid-swa-memory
    --disable-fast-image-processor --mm-enable-dp-encoder --enable-tokenizer-batch-encode
    --enable-dynamic-batch-tokenizer --weight-loader-disable-mmap --enable-lora-overlap-loading
    --attention-backend= --mm-attention-backend= --sampling-backend= --lora-backend=
    --schedule-policy= --schedule-conservativeness= --max-prefill-tokens= --cuda-graph-max-bs=
    --page-size= --stream-interval= --lora-target-modules+ --grammar-backend= --model-impl=
    --prefill-attention-backend= --decode-attention-backend= --cuda-graph-bs+ --warmups=
    --cuda-graph-max-bs-decode= --cuda-graph-max-bs-prefill= --cuda-graph-bs-decode+
    --cuda-graph-bs-prefill+ --num-continuous-decode-steps= --radix-eviction-policy=
    --tokenizer-worker-num= --detokenizer-worker-num= --image-processor-backend=
    --mm-feature-transport= --guided-decoding-backend= --mm-encoder-attn-backend=
    -cc= -O= -O0 -O1 -O2 -O3 --optimization-level= --max-seq-len-to-capture= --moe-backend=
    --disable-mm-preprocessor-cache --mm-shm-cache-max-object-size-mb= --disable-cascade-attn
    --safetensors-load-strategy= --max-parallel-loading-workers= --fully-sharded-loras
    --structured-outputs-config= --kv-sharing-fast-prefill --num-scheduler-steps=
    --api-server-count= --mamba-cache-mode= --mamba-scheduler-strategy=""": ignored(
        "mmserve makes that choice itself"
    ),
    """--enable-torch-compile --enable-p2p-check --disable-custom-all-reduce --disable-disk-cache
    --disable-regex-jump-forward --enable-hierarchical-cache --enable-hicache --enable-lmcache
    --enable-memory-saver --enable-nccl-nvls --enable-symm-mem --enable-priority-scheduling
    --sleep-on-idle --nccl-port= --additional-ports+ --load-balance-method= --dist-init-addr=
    --nccl-init-addr= --dist-timeout= --crash-dump-folder= --torch-compile-max-bs=
    --max-torch-compile-bs= --hicache-ratio= --hicache-size= --hicache-write-policy=
    --file-storage-path=""": ignored("mmserve has no such feature"),
    """--speculative-config= --speculative-algorithm= --speculative-algo= --speculative-num-steps=
    --speculative-eagle-topk= --speculative-num-draft-tokens=""": ignored(
        "mmserve speculates by default, and chooses its drafts and their number itself"
    ),
    "--speculative-draft-model-path=": ignored("mmserve speculates without a draft model"),
    "--enable-expert-parallel -ep --ep-size= --ep= --expert-parallel-size=": ignored(
        "--tp-size divides each expert among its GPUs, and each replica of --dp-size holds them all"
    ),
    """--enable-log-requests --disable-log-requests --disable-log-stats --log-requests
    --log-requests-level= --log-level-http= --decode-log-interval= --show-time-cost
    --enable-request-time-stats-logging --uvicorn-log-level=""": ignored(
        "--log-level info gives each call one line, which never has its content"
    ),
    "--enable-trace": ignored("--otlp-traces-endpoint turns traces on"),
    "--trust-remote-code": ignored("a checkpoint's own code is never run"),
}

_NEEDLESS: dict[str, Translate] = {
    "--enable-lora": ignored("--lora-paths or --lora-dir turns adapters on"),
    "--no-allow-local-media-files": ignored("that is the default"),
    """--enable-auto-tool-choice --enable-reasoning --enable-prompt-tokens-details --enable-metrics
    --enable-multimodal --enable-cache-report --enable-mixed-chunk --enable-nan-detection
    --enable-metrics-for-all-schedulers --enable-prefix-mm-cache --keep-mm-feature-on-device
    --lora-strict-loading --constrained-json-disable-any-whitespace""": ignored(
        "that is always on"
    ),
}

_REFUSED: dict[str, Translate] = {
    "--pp-size= --pipeline-parallel-size= -pp=": only("1", "use --tp-size"),
    "--nnodes=": only("1", _ONE_MACHINE),
    "--node-rank=": only("0", _ONE_MACHINE),
    "--base-gpu-id=": only("0", "use --device cuda:N or CUDA_VISIBLE_DEVICES"),
    "--tokenizer-mode=": only("auto", "the fast tokenizer is always used"),
    "--chat-template-content-format=": only(
        "auto or openai", "the template tells if it takes parts, and each image keeps its place"
    ),
    "--allow-auto-truncate": refused("a prompt is never cut to fit"),
    "--enable-deterministic-inference": refused("in 16 bits, another batch can flip a near tie"),
    "--mm-process-config=": refused("use --mm-processor-kwargs"),
    "--preferred-sampling-params=": refused("use --override-generation-config"),
    "--allow-local-media-files --allowed-local-media-paths+": refused(
        "use --allowed-local-media-path, with one folder"
    ),
    "--media-url-max-file-size-mb=": refused("use --max-media-bytes"),
    "--cpu-offload-gb=": only("0", "use --quantization fp8 or --tp-size to fit a model"),
    "--enable-dp-attention --attn-dp-size= --disaggregation-mode=": refused("use --dp-size"),
    "--kv-cache-memory-bytes= --kv-cache-memory=": refused("use --max-total-tokens"),
    "--download-dir=": refused("set HF_HUB_CACHE"),
    "--hf-token=": refused("set HF_TOKEN"),
    "--tokenizer-revision=": refused("the model's own tokenizer follows --revision"),
    "--ssl-keyfile= --ssl-certfile= --root-path= --fastapi-root-path=": refused(
        "leave that to a proxy in front"
    ),
    "--incremental-streaming-output --stream-output": refused("/generate's events are cumulative"),
    "--admin-api-key=": refused("name an admin in --api-keys"),
}

# A flag of our own wins over these.
UNTRANSLATED = TUNING | _NEEDLESS | _REFUSED
