"""What fits where, from a checkpoint's config alone."""

import sys

from finback.config import ModelConfig, Options
from finback.config.collectives import LINKS, collective_seconds
from finback.config.roofline import GIB, GPUS, Costs
from finback.server.flags import parse_options, server_parser

CONTEXT = 1024  # of each sequence, for the floors


def _print_step(label: str, batch: int, seconds: float) -> None:
    print(f"{label + ':':36}{1000 * seconds:.2f} ms a step, {batch / seconds:,.0f} tokens/s")


def _floors(
    options: Options, config: ModelConfig, name: str, costs: Costs, pool_tokens: int
) -> None:
    for batch in (1, 32, 256):
        if batch * CONTEXT <= pool_tokens:
            floor = costs.decode_seconds(GPUS[name], batch, batch * CONTEXT)
            _print_step(f"Decode floor, {batch} x {CONTEXT:,} tokens", batch, floor)
            if collectives := collective_seconds(options, config, LINKS[name], batch):
                _print_step("  with collectives (an estimate)", batch, floor + collectives)


def _report(options: Options, config: ModelConfig, name: str) -> bool:
    from finback.engine.startup.defaults import choose_dtype, dtype_warning
    from finback.engine.startup.estimate import estimate_fit, layouts_that_fit
    from finback.engine.startup.host_tier import asked_host_pages
    from finback.tools.layouts import compare_layouts

    if warning := dtype_warning(options, config):
        print(warning, file=sys.stderr)
    gpu = GPUS[name]
    dtype = str(choose_dtype(options, config, on_gpu=True)).removeprefix("torch.")
    stored = config.quantization.format if config.quantization else dtype
    costs, reserve, pool = estimate_fit(options, config, gpu.memory)
    pools = f" in each of {options.dp_size} pools" if options.dp_size > 1 else ""
    lines = {
        "Model": f"{config.model_type} in {stored}, {options.parallel.flags()}, on {name.upper()}",
        "Weights on each GPU": f"{costs.weight_bytes / GIB:.1f} of {gpu.memory / GIB:.1f} GiB",
        "Reserve (an estimate)": f"{reserve / GIB:.1f} GiB",
        "KV for a token": f"{costs.kv_bytes / 1024:.1f} KiB on each GPU",
        "KV pool": f"{pool:,} tokens{pools}",
    }
    if costs.host_weight_bytes:
        lines["Tables in each node's host memory"] = f"{costs.host_weight_bytes / GIB:.1f} GiB"
    page = config.page_tokens
    host_pages = asked_host_pages(options, pool // page, page * costs.host_kv_bytes, on_gpu=True)
    if host_tokens := page * host_pages:
        size = host_tokens * costs.host_kv_bytes / GIB
        lines["Host tier, if memory allows"] = (
            f"{host_tokens:,} tokens{pools}, {size:.1f} GiB a GPU"
        )
    for label, value in lines.items():
        print(f"{label + ':':36}{value}")
    _floors(options, config, name, costs, pool)
    if not pool:
        others = list(layouts_that_fit(options, config, gpu.memory)) or ["none up to --tp 32"]
        print("The model does not fit. These do:", *others, sep="\n  ")
    if options.context_length:
        compare_layouts(options, config, name, options.context_length)
    return pool > 0


def main(arguments: list[str] | None) -> None:
    parser = server_parser("plan")
    parser.description = (
        "Weights, KV capacity and decode floors for the server's flags. "
        "With --context-length it also compares the layouts of the same GPUs."
    )
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100", help="(h100)")
    options = parse_options(arguments, parser)
    if not _report(options, options.model_config(), parser.parse_args(arguments).gpu):
        sys.exit(1)
