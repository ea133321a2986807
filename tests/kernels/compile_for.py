"""Compile what a server would, for a card that need not be present, and print a line a kernel.

python -m tests.kernels.compile_for CARD MODEL...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.config import ParallelConfig, Quantization, read_config
from finback.distributed.groups import Groups
from finback.engine.limits import Limits
from finback.engine.runner import runner
from finback.engine.runner.sizes import padded
from finback.engine.startup import warmup
from finback.kernels import device
from finback.kernels.device import launch
from finback.kernels.quant.weight import FP8
from finback.models.decoder import Decoder
from finback.weights.store import WeightStore

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"
GROUPS = {"fp8": 1, "fp8_blocks": 128, "awq": 128, "nvfp4": 16, "mxfp4": 32}
LAYOUTS = {"tp8": ParallelConfig(8), "ep8": ParallelConfig(8, 8)}
SUBSETS = {
    "attention": "attention",
    "gemm": "gemm.linear",
    "experts": "moe.grouped_gemm",
    "v4": ("attention", "hyper", "moe.token_routing"),
    "v41": ("attention.compressed", "engram"),
    "only-v41": ("attention.compressed.shared_rows", "attention.compressed.candidates", "engram"),
}
# One layer of each kind.
LAYERS = {
    "DeepSeek-V4-Flash": {
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
    },
    "DeepSeek-V4.1-Flash": {
        "num_hidden_layers": 3, "compress_ratios": [2, 1, 1], "kv_source_layer_ids": [0, 1],
        "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1,
    },
}  # fmt: skip
CARDS = {
    "A100": device.GpuInfo(80, 108, 166_912),
    "A40": device.GpuInfo(86, 84, 101_376),
    "H100": device.GpuInfo(90, 132, 232_448),
}


def pretend(card):
    """Send tensors without storage down the Triton path, and compile for `card`."""
    target = GPUTarget("cuda", card.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    device.card = lambda: card
    torch._scaled_mm = lambda a, b, *_, out_dtype: a.new_empty(len(a), b.shape[1], dtype=out_dtype)
    device.is_gpu = lambda _: True
    runner.PendingOutput = lambda *_: None  # there is nothing to copy back


def launch_only(modules, kernel, *arguments, **options):
    if kernel.fn.__module__.removeprefix("finback.kernels.").startswith(modules):
        launch(kernel, *arguments, **options)


def kernels_of(model):
    """A config's name, then any of a format or "published", "cache", a drafter and a layout.

    They are joined by colons, and "invariant" may be too. With one of `SUBSETS`, the other kernels
    are left out, which saves most of the time.
    """
    name, *extras = model.split(":")
    modules = next((SUBSETS[each] for each in extras if each in SUBSETS), "")
    device.launch = partial(launch_only, modules)
    device.batch_invariant = "invariant" in extras
    overrides = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    overrides |= LAYERS.get(name.replace("Pro", "Flash").removesuffix("-0731"), {})
    overrides["dspark_target_layer_ids"] = [0, 1, 2]
    config = read_config(CONFIGS / name, overrides, with_dspark="dspark" in extras)
    drafts = 5 if config.dspark else 3 * ("ngram" in extras)
    quantization = next(
        (Quantization(each, GROUPS[each]) for each in extras if each in GROUPS), None
    )
    if "published" in extras:
        quantization = config.quantization
    groups = Groups.unconnected(
        next((LAYOUTS[each] for each in extras if each in LAYOUTS), ParallelConfig())
    )
    decoder = Decoder(
        replace(config, mtp_layer=None, max_drafts=drafts),
        WeightStore(torch.device("meta"), torch.bfloat16, quantization),
        groups,
    )
    limits = Limits(
        config.vocab_size,
        config.context_length,
        2048,
        8192,
        drafts=drafts,
        windows=config.windows,
        page_tokens=config.page_tokens,
        upper_warmup=config.upper_warmup,
    )
    started = runner.Runner(decoder, limits, FP8 if "cache" in extras else None)
    kernels = warmup.compile_kernels(started)
    with device.compile_only() as later:
        for tokens in (1, 3, 17, 33, 67, 255, 530, 2049, 5001):
            warmup.run_worst_step(started, started.inputs.shape(padded(tokens), tokens // 40))
        warmup.run_worst_step(started, warmup.largest_shape(started))
    assert set(later) <= set(kernels), "a step would compile after start-up"
    return kernels


def overlaps_registers(ptx):
    """Whether wgmmas that read registers are left running in turn: see `wait_wgmma`."""
    from_registers = re.search(r"wgmma.mma_async\S+ {[^}]+}, {", ptx)
    return bool(from_registers and re.search(r"wgmma.wait_group.sync.aligned [1-9]", ptx))


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        words = subprocess.check_output(command, text=True).split()
    usage = dict(word.split(":") for word in words if word.startswith(("REG:", "STACK:")))
    constants = {kernel.src.fn.arg_names[path[0]]: v for path, v in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "block_m": constants.get("BLOCK_M"),
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "wgmma": "wgmma.mma_async" in kernel.asm["ptx"],
        "overlaps_registers": overlaps_registers(kernel.asm["ptx"]),
    }


if __name__ == "__main__":
    pretend(CARDS[sys.argv[1]])
    for model in sys.argv[2:]:
        for kernel in sorted(kernels_of(model), key=lambda kernel: kernel.name):
            print(json.dumps({"model": model} | describe(kernel)))
