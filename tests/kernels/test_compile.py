"""Every kernel that a server would use compiles for each card, and fits its shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.compile_for import CARDS, CONFIGS

# The older cards run the same code, so they share the formats. The A40 has least shared memory.
MODELS = {
    "H100": [
        "DeepSeek-V2-Lite",
        "DeepSeek-V3:fp8_blocks:cache:tp8:ngram",
        "DeepSeek-V3:fp8_blocks:ep8",
        "DeepSeek-V2:tp8:experts",
        "DeepSeek-V2:fp8:tp8:experts",
        "DeepSeek-V3:nvfp4:tp8:experts",
        "DeepSeek-V3:nvfp4:ep8:experts",
        "Qwen2-72B-Instruct-AWQ:awq",
        "Meta-Llama-3-8B:gemm:invariant",
        "GLM-4.7-Flash:attention",
        "Mistral-7B-v0.1:attention",
        "DeepSeek-V3.2:attention:cache",
        "DeepSeek-V4.1-Flash:v41:published:cache:tp8:dspark",
        "DeepSeek-V4-Flash:v4:cache:tp8",
        "DeepSeek-V4-Flash:v41:tp8",
    ],
    "A100": [
        "DeepSeek-V3:nvfp4:tp8:ngram",
        "DeepSeek-V3:nvfp4:ep8",
        "Meta-Llama-3-8B:fp8:cache",
        "GLM-4.5-Air:attention",
        "Qwen3-32B:attention",
        "DeepSeek-V3.2:attention:tp8:ngram",
        "gpt-oss-120b:mxfp4:tp8",
        "DeepSeek-V4-Flash:v4:tp8",
        "DeepSeek-V4.1-Flash:only-v41:tp8",
    ],
    "A40": [
        "DeepSeek-V3:fp8_blocks:tp8:ngram",
        "SmolLM2-135M-Instruct",
        "GLM-4.7-Flash:attention",
        "DeepSeek-V4-Flash:v4:cache:tp8",
        "DeepSeek-V4.1-Flash:only-v41:published:cache:tp8",
    ],
}
KERNELS = {
    "_decode", "_merge", "_prefill", "_expand", "_route", "_sort", "_grouped_gemm", "_gemm",
    "_head_linear", "_rms_norm", "_rope_and_cache", "_mla_inputs", "_skinny",
    "_scan", "_pick", "_apply_token_bitmask", "_ngram", "_combine", "_gemv", "_pair_gemv",
    "_merge_and_project", "_apply_penalties", "_verify", "_roll_back",
}  # fmt: skip
INDEXERS = {"_index_rope_and_cache", "_index_scores", "_top_k"}
V4S = {
    "_attend_rows", "_merge_and_rotate", "_rope_and_cache_rows", "_compress", "_write_carries",
    "_index_queries", "_update_streams", "_collapse_and_norm", "_route_by_token",
}  # fmt: skip
V41S = {
    "_pool_rows", "_cache_shared_rows", "_score_blocks", "_keep_candidates", "_cache_classes",
    "_look_up", "_add_gated",
}  # fmt: skip
HOPPERS = {
    "mla_decode_hopper", "_grouped_gemm_hopper", "_prefill_hopper", "_expand_hopper", "_quantize",
    "attend_rows_hopper",
}  # fmt: skip


@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_and_fit(card):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_for", card, *MODELS[card]],
        cwd=CONFIGS.parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    names = {k["name"] for k in kernels}
    assert names >= KERNELS | V4S | V41S
    assert names & HOPPERS == (HOPPERS if card == "H100" else set())
    assert (names >= INDEXERS) == any("V3.2" in model for model in MODELS[card])
    assert ("_token_down" in names) == any("ep8" in model for model in MODELS[card])
    assert [k for k in kernels if k["shared"] > CARDS[card].shared_bytes] == []
    assert [k for k in kernels if k["stack"] > 128] == [], "registers spill"
    # Gluon waits where it is told to, and that kernel waits in every iteration.
    assert {k["name"] for k in kernels if k["overlaps_registers"]} <= {"_prefill_hopper"}
    if card == "H100":
        multipliers = ("_grouped_gemm", "_prefill", "_expand", "_index_scores")
        # A 4-bit tile of 8 tokens takes mma.sync, so that its warps need not wait for each other.
        assert all(k["wgmma"] == (k["block_m"] != 8) for k in kernels if k["name"] in multipliers)
