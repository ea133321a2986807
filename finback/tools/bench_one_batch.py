"""Time a batch's prefill and decode steps on the real engine, with no HTTP and no tokenizer."""

import asyncio
import itertools
import random
import statistics
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from finback.arrays import cdiv
from finback.config import PAGE, Options, StartupError
from finback.config.roofline import known_gpu
from finback.engine.client import EngineClient, Output
from finback.engine.cluster.launcher import Ranks, run_member
from finback.engine.messages import Sampling, Submit, Update
from finback.server.flags import number_in, parse_options, server_parser
from finback.tools.records import append_record

SHOWN_STEPS = 5
MAX_CHUNK = 16384


class Bench:
    """Drives an engine as the frontend would, and notes when each step's tokens arrive."""

    def __init__(self, options: Options, ranks: Ranks) -> None:
        self.options = options
        self.config = options.model_config()
        self.engine = EngineClient(ranks)
        self._ids = itertools.count()
        self._wake = asyncio.Event()
        self._outputs: list[Output] = []
        self._times: list[float] = []  # at which every sequence had one more token

    async def start(self) -> None:
        self._running = asyncio.create_task(self.engine.run(self._wake.set, self._note))
        self._running.add_done_callback(lambda _: self._wake.set())
        await self._wait()

    async def _wait(self) -> None:
        await self._wake.wait()
        self._wake.clear()
        if self.engine.failure:
            raise StartupError(self.engine.failure)

    def _note(self, _: Update) -> None:
        least = min((len(output.tokens) for output in self._outputs), default=0)
        self._times += [time.perf_counter()] * (least - len(self._times))
        self._wake.set()

    async def latencies(self, batch: int, length: int, new: int) -> list[float]:
        """Of the prefill, then of each decode step."""
        # Sequences that start early go on until the last has finished, so the batch stays whole.
        chunks = batch * length * self.options.dp_size // (self.options.chunked_prefill_size or 1)
        sampling = Sampling(min(new + max(chunks, 0), self.max_length - length))
        prompts = (random.choices(range(self.config.vocab_size), k=length) for _ in range(batch))
        submits = [Submit(next(self._ids), prompt, sampling) for prompt in prompts]
        self._outputs = [Output(self._wake, 0) for _ in submits]
        self._times = []
        start = time.perf_counter()
        self.engine.submit(list(zip(submits, self._outputs, strict=True)))
        while len(self._times) < new:
            await self._wait()
            if any(output.finish == "not finite" for output in self._outputs):
                raise StartupError("the model's logits were not finite")
        self.engine.abort([submit.id for submit in submits])
        return [b - a for a, b in itertools.pairwise([start, *self._times[:new]])]

    @property
    def max_length(self) -> int:
        assert self.engine.ready
        return self.engine.ready.max_length

    def floors(self, batch: int, length: int, new: int) -> tuple[float, float]:
        """Of the prefill and of a decode step, or zeros if the card is not known."""
        assert self.engine.ready
        if not (gpu := known_gpu(self.engine.ready.gpu)):
            return 0, 0
        from finback.engine.startup.estimate import estimate_fit

        costs = estimate_fit(self.options, self.config, gpu.memory).costs
        own = cdiv(batch, self.options.dp_size)
        prefill = costs.first_token_seconds(gpu, length, own)
        return prefill, costs.decode_seconds(gpu, own, own * (length + new // 2))

    async def measure(self, batch: int, length: int, new: int) -> dict[str, float]:
        prefill, *steps = await self.latencies(batch, length, new)
        floors = self.floors(batch, length, new)

        def rate(tokens: int, seconds: float, floor: float = 0) -> str:
            share = f", {floor / seconds:.0%} of the floor's speed" if floor else ""
            return f"throughput: {tokens / max(seconds, 1e-9):9.2f} token/s{share}"

        print(f"Prefill. latency: {prefill:6.5f} s, {rate(batch * length, prefill, floors[0])}")
        result = {"prefill_latency": prefill, "prefill_throughput": batch * length / prefill}
        for index, step in enumerate(steps[:SHOWN_STEPS]):
            print(
                f"Decode {index}. Batch size: {batch}, latency: {step:6.5f} s, {rate(batch, step)}"
            )
        if steps:
            median = max(statistics.median(steps), 1e-9)
            print(
                f"Decode.  median latency: {median:6.5f} s, median {rate(batch, median, floors[1])}"
            )
            result |= {"median_decode_latency": median, "median_decode_throughput": batch / median}
        least = floors[0] + len(steps) * floors[1]
        total = prefill + sum(steps)
        tokens = batch * (length + new)
        print(f"Total. latency: {total:6.3f} s, {rate(tokens, total, least)}")
        return result | {"total_latency": total, "overall_throughput": tokens / total}

    async def profile(self, batch: int, length: int, trace: Path) -> None:
        print(
            f"Profile of a prefill and {SHOWN_STEPS} decode steps, traced to {trace}:", flush=True
        )
        await self.engine.profile()
        await self.latencies(batch, length, min(SHOWN_STEPS + 1, self.max_length - length))
        await self.engine.profile(str(trace.absolute()))
        if self.engine.failure:
            raise StartupError(self.engine.failure)


async def _run(bench: Bench, args: Namespace) -> None:
    await bench.start()
    assert bench.engine.ready
    sizes = []
    for batch, length, new in itertools.product(args.batch_size, args.input_len, args.output_len):
        slots = batch * (length + new + PAGE)
        if length + new > bench.max_length or slots > bench.engine.ready.pool_tokens:
            print(f"Skipping {batch} x ({length} + {new}) tokens: more than the context or pool")
        else:
            sizes.append((batch, length, new))
    if sizes:
        print("Warmup ...")
        await bench.measure(*sizes[0][:2], min(sizes[0][2], 32))
        print("Benchmark ...")
    for batch, length, new in sizes:
        case = {
            "run_name": args.run_name,
            "batch_size": batch,
            "input_len": length,
            "output_len": new,
        }
        append_record(args.result_filename, case | await bench.measure(batch, length, new))
        if args.profile:
            await bench.profile(batch, length, Path(f"profile_{batch}x{length}.trace.json"))


def main(arguments: list[str] | None) -> None:
    parser = server_parser("bench_one_batch")
    parser.description = __doc__
    add = parser.add_argument_group("benchmark").add_argument
    for flag, default in (("--batch-size", 1), ("--input-len", 1024), ("--output-len", 16)):
        add(
            flag,
            type=number_in(int, 1),
            nargs="+",
            default=[default],
            help=f"one or more ({default})",
        )
    add("--run-name", default="default")
    add("--result-filename", type=Path, default=Path("result.jsonl"), help="(result.jsonl)")
    add("--profile", action="store_true", default=False, help="write a trace, and list the kernels")
    options = parse_options(arguments, parser)
    args = parser.parse_args(arguments)
    chunk = (
        min(max(args.batch_size) * max(args.input_len), MAX_CHUNK) * options.parallel.attn_dp_size
    )
    running = max(args.batch_size) * options.parallel.attn_dp_size
    options = replace(options, disable_radix_cache=True, max_running_requests=running)
    options = replace(options, chunked_prefill_size=options.chunked_prefill_size or chunk)
    if options.node_rank:
        raise SystemExit(run_member(options))
    options.model_config()
    ranks = Ranks(options)

    async def start() -> None:
        await _run(Bench(options, ranks), args)

    try:
        asyncio.run(start())
    finally:
        ranks.stop()
