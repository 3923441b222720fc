#!/bin/sh
# Serves a folder of write_models.py with vLLM 0.36.0, set as it was for docs/performance.md.
# It listens where `mmserve bench` looks by default. Further flags go to vLLM.
#
#   benchmarks/serve_vllm.sh models/qwen3-vl-8b [--quantization fp8]
set -eu
model=${1:?name a model folder}
shift

# Graphs for the vision tower are off by default. The workloads need no video, and fit this context.
if grep -q '"qwen3_' "$model/config.json"; then
    set -- --compilation-config '{"cudagraph_mm_encoder": true}' --gdn-prefill-backend triton \
        --limit-mm-per-prompt '{"video": 0}' --max-model-len 16384 "$@"
elif grep -q '"gemma4"' "$model/config.json"; then
    set -- --attention-backend TRITON_ATTN \
        --limit-mm-per-prompt '{"video": 0}' --max-model-len 16384 "$@"
fi
[ -f "$model/model.safetensors" ] || set -- --load-format dummy "$@"

# The figures were taken without FlashInfer and DeepGEMM.
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo

# Each API server is a process that decodes images, so with one vLLM's GPU would wait for them.
exec vllm serve "$model" --host 127.0.0.1 --port 30000 \
    --api-server-count 8 --disable-uvicorn-access-log "$@"
