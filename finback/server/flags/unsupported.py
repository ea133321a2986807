"""Other engines' flags that finback does without: those with no effect, and those refused.

A flag has no effect if it asks for what finback always does, or picks among the other engine's
kernels, threads and diagnostics. One that would change an answer, the wire format or who may call
is refused, and so is any flag that is not listed here.
"""

from typing import NamedTuple

from finback.engine.messages import MAX_TOP_LOGPROBS


class Idle(NamedTuple):
    """One engine's flags that have no effect, by how many values each takes."""

    switches: list[str]
    settings: list[str]
    lists: list[str]


SGLANG_IDLE = Idle(
    switches=[
        # finback does so anyway, or has no need to.
        "--trust-remote-code", "--enable-mla", "--disable-flashinfer", "--enable-metrics",
        "--enable-mixed-chunk", "--enable-priority-scheduling", "--enable-fp32-lm-head",
        "--skip-server-warmup", "--sleep-on-idle",
        # Compilers and graphs.
        "--enable-torch-compile", "--disable-cuda-graph-padding", "--enable-piecewise-cuda-graph",
        "--disable-piecewise-cuda-graph", "--disable-prefill-cuda-graph",
        # Kernels.
        "--enable-flashinfer-mla", "--enable-flashmla", "--flashinfer-mla-disable-ragged",
        "--disable-flashinfer-sampling", "--disable-flashinfer-autotune",
        "--disable-shared-experts-fusion", "--disable-chunked-prefix-cache",
        "--triton-attention-reduce-in-fp32", "--enable-flashinfer-cutlass-moe",
        "--enable-flashinfer-trtllm-moe",
        # Sparse attention, which SGLang first called NSA.
        "--enable-nsa-prefill-context-parallel", "--enable-dsa-prefill-context-parallel",
        # Collectives, and where experts are placed.
        "--enable-dp-lm-head", "--enable-deepep-moe", "--enable-eplb", "--enable-p2p-check",
        "--enable-two-batch-overlap", "--enable-single-batch-overlap", "--enable-mscclpp",
        "--enable-symm-mem", "--enable-flashinfer-allreduce-fusion",
        "--enable-torch-symm-mem", "--pre-warm-nccl",
        # Scheduling, loading and diagnostics.
        "--disable-overlap-schedule", "--enable-tokenizer-batch-encode",
        "--disable-outlines-disk-cache", "--weight-loader-disable-mmap", "--show-time-cost",
        "--enable-metrics-for-all-schedulers", "--collect-tokens-histogram",
        "--enable-request-time-stats-logging",
    ],
    settings=[
        # Compilers and graphs.
        "--torch-compile-max-bs", "--cuda-graph-max-bs", "--cuda-graph-max-bs-decode",
        "--cuda-graph-max-bs-prefill", "--piecewise-cuda-graph-max-tokens",
        # Kernels.
        "--moe-runner-backend", "--grammar-backend", "--sampling-backend", "--fp8-gemm-backend",
        "--fp4-gemm-backend", "--prefill-attention-backend", "--decode-attention-backend",
        "--triton-attention-num-kv-splits", "--speculative-attention-mode",
        "--speculative-moe-runner-backend", "--page-size",
        # Sparse attention. --nsa-prefill and --nsa-decode are older names, not abbreviations.
        "--nsa-prefill", "--nsa-decode", "--nsa-prefill-backend", "--nsa-decode-backend",
        "--nsa-prefill-cp-mode", "--dsa-prefill-backend", "--dsa-decode-backend",
        "--dsa-prefill-cp-mode", "--dsa-topk-backend", "--dsa-paged-mqa-logits-backend",
        # Collectives, and where experts are placed.
        "--moe-dense-tp-size", "--moe-a2a-backend", "--deepep-mode", "--deepep-config",
        "--ep-num-redundant-experts", "--ep-dispatch-algorithm", "--init-expert-location",
        "--eplb-algorithm", "--eplb-rebalance-num-iterations", "--eplb-rebalance-layers-per-chunk",
        "--expert-distribution-recorder-mode", "--tbo-token-distribution-threshold", "--nccl-port",
        # Scheduling and loading.
        "--schedule-policy", "--load-balance-method", "--radix-eviction-policy",
        "--num-continuous-decode-steps", "--scheduler-recv-interval", "--tokenizer-worker-num",
        "--model-loader-extra-config", "--hicache-write-policy", "--hicache-io-backend",
        "--hicache-mem-layout",
    ],
    lists=["--cuda-graph-bs", "--cuda-graph-bs-decode"],
)  # fmt: skip

VLLM_IDLE = Idle(
    switches=[
        # finback does so anyway.
        "--enable-auto-tool-choice", "--enable-reasoning", "--enable-chunked-prefill",
        "--enable-request-id-headers", "--headless",
        # Scheduling, kernels and diagnostics.
        "--async-scheduling", "--no-async-scheduling", "--enable-dbo", "--use-v2-block-manager",
        "--disable-cascade-attn", "--disable-nccl-for-dp-synchronization",
        "--disable-frontend-multiprocessing", "--disable-log-stats",
    ],
    settings=[
        # Compilers, graphs and kernels.
        "--compilation-config", "-cc", "--optimization-level", "-O", "--max-seq-len-to-capture",
        "--max-cudagraph-capture-size", "--moe-backend", "--guided-decoding-backend",
        "--block-size", "--all2all-backend", "--eplb-config",
        # Processes, scheduling and loading.
        "--distributed-executor-backend", "--api-server-count", "--tokenizer-pool-size",
        "--num-scheduler-steps", "--swap-space", "--max-parallel-loading-workers",
        "--safetensors-load-strategy",
    ],
    lists=["--cudagraph-capture-sizes"],
)  # fmt: skip


class Refusal(NamedTuple):
    flags: list[str]  # patterns, in which * stands for any text
    reason: str


class Neutral(NamedTuple):
    """Flags that have no effect with one of these values, and are refused with any other."""

    flags: list[str]
    values: list[str]
    reason: str


ONLY_GENERATES = "finback only generates text"
ALL_ON_GPU = "weights and the KV cache stay on the GPU: raise --tp, or give --quantization fp8"

NEUTRAL = [
    Neutral(
        ["--pp-size", "--pipeline-parallel-size", "-pp"],
        ["1"],
        "there are no pipeline stages: give --tp all the GPUs, with --nnodes if they span nodes",
    ),
    Neutral(
        ["--decode-context-parallel-size", "--dcp-size", "-dcp", "--attn-cp-size"],
        ["1"],
        "a sequence is not split among GPUs: the nearest is --enable-dp-attention",
    ),
    Neutral(["--task", "--runner"], ["auto", "generate"], ONLY_GENERATES),
    Neutral(["--cpu-offload-gb"], ["0"], ALL_ON_GPU),
    Neutral(["--gpu-id-step"], ["1"], "choose the GPUs with CUDA_VISIBLE_DEVICES"),
    Neutral(["--model-impl"], ["auto", "sglang", "vllm"], "finback runs only its own models"),
    Neutral(["--max-logprobs"], [str(MAX_TOP_LOGPROBS)], f"the bound is {MAX_TOP_LOGPROBS}"),
    Neutral(["--scheduling-policy"], ["fcfs"], "here a higher priority always goes first"),
    Neutral(["--log-requests-level"], ["2", "3"], "--log-requests logs prompts and answers"),
    Neutral(
        ["--chat-template-content-format"],
        ["auto", "string"],
        "a chat template gets each message's content as a string",
    ),
]

REFUSED = [
    Refusal(
        ["--disaggregation-*", "--kv-transfer-config", "--enable-pdmux"],
        "prefill and decode run in one server: put whole servers behind a gateway",
    ),
    Refusal(["--is-embedding", "--convert", "--pooler-config"], ONLY_GENERATES),
    Refusal(
        ["--grpc", "--grpc-*"], "finback serves HTTP: point the gateway at its http:// address"
    ),
    Refusal(["--*lora*"], "there is no LoRA: merge the adapter into the checkpoint"),
    Refusal(
        ["--enable-multimodal", "--mm-*", "--limit-mm-*", "--allowed-local-media-path*"],
        "finback's models take only text: leave it out",
    ),
    Refusal(
        ["--speculative-draft-*", "--speculative-model", "--speculative-token-map"],
        "finback runs no separate draft model: leave it out, and give --speculative-algorithm "
        "NEXTN for the checkpoint's own MTP layer, DSPARK for its DSpark, or NGRAM",
    ),
    Refusal(
        ["--speculative-accept-threshold-*"],
        "a draft counts only if it is the token that would have been sampled",
    ),
    Refusal(
        ["--hicache-storage-*", "--enable-lmcache", "--kv-offloading-*"],
        "KV goes no further than host memory, which --hicache-size sizes",
    ),
    Refusal(["--offload-*", "--kt-*"], ALL_ON_GPU),
    Refusal(
        ["--enable-memory-saver", "--enable-sleep-mode"],
        "a server keeps its GPU memory until it exits: leave it out",
    ),
    Refusal(["--kv-cache-memory-bytes", "--num-gpu-blocks-override"], "give --max-total-tokens"),
    Refusal(["--max-num-queued-reqs"], "--max-queued-requests bounds the requests that wait"),
    Refusal(["--torchao-config"], "the nearest is --quantization fp8"),
    Refusal(
        ["--quantization-param-path", "--calculate-kv-scales"],
        "an FP8 cache uses the scales in the checkpoint, or none: leave it out",
    ),
    Refusal(
        ["--data-parallel-*"],
        "leave it out; several nodes take --nnodes, --node-rank and --dist-init-addr",
    ),
    Refusal(
        ["--override-generation-config", "--preferred-sampling-params"],
        "sampling defaults go in the model's generation_config.json, or in each request",
    ),
    Refusal(["--default-chat-template-kwargs"], "send chat_template_kwargs with each request"),
    Refusal(
        ["--stream-output", "--incremental-streaming-output"],
        "/generate streams all the text so far; the OpenAI routes stream deltas",
    ),
    Refusal(["--skip-tokenizer-init"], "leave it out: requests may still bring token ids"),
    Refusal(
        ["--enable-custom-logit-processor", "--logits-processors", "--*-plugin", "--middleware"],
        "finback runs no code from a request or a plugin",
    ),
    Refusal(
        ["--ssl-*", "--allowed-origins", "--root-path", "--fastapi-root-path"],
        "leave TLS, CORS and path prefixes to a proxy in front",
    ),
    Refusal(["--admin-api-key"], "every route takes the keys of --api-key"),
    Refusal(["--hf-token"], "set HF_TOKEN"),
    Refusal(["--config"], "give the file's settings as flags"),
]
