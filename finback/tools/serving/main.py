"""Load a server with streamed requests, and report its throughput and latency."""

import gc
import itertools
import math
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from tokenizers import Tokenizer
from tqdm import tqdm

from finback.config import StartupError, model_folder
from finback.engine.cluster.network import raise_file_limit
from finback.server.flags import json_object, number_in
from finback.server.text.tokenizer import load_backend
from finback.tools import remote
from finback.tools.records import append_record
from finback.tools.serving.client import ROUTES, Client, Trace
from finback.tools.serving.report import Figures, draw_chart, figures_of, print_report
from finback.tools.serving.workloads import Prompt, make_prompts

BUSY = 0.85  # of a core: beyond this the client delays what it times
SHARED_PREFIX = {
    "num-groups": 64, "prompts-per-group": 16, "system-prompt-len": 2048, "question-len": 128,
    "output-len": 256,
}  # fmt: skip


def _parser() -> ArgumentParser:
    parser = ArgumentParser("finback bench_serving", description=__doc__, allow_abbrev=False)
    remote.add_address_flags(parser)
    add = parser.add_argument
    count = number_in(int, 1)
    add("--backend", choices=ROUTES, default="sglang", help="picks the route (sglang: /generate)")
    add("--tokenizer", help="a folder or a Hugging Face id; default: the model's")
    add(
        "--dataset-name",
        choices=["sharegpt", "random", "random-ids", "generated-shared-prefix"],
        default="sharegpt",
    )
    add("--dataset-path", type=Path, help="ShareGPT's JSON; default: the hub's")
    add("--num-prompts", "--num-prompt", type=count, default=1000, help="(1000)")
    add("--sharegpt-output-len", type=count, help="default: that of the real answer")
    for side in ("input", "output"):
        add(f"--random-{side}-len", f"--random-{side}", type=count, default=1024, help="(1024)")
    add(
        "--random-range-ratio",
        type=number_in(float, 0, 1),
        default=0,
        help="least share of those (0)",
    )
    for name, default in SHARED_PREFIX.items():
        add(f"--gsp-{name}", type=count, default=default, help=f"({default})")
    add(
        "--request-rate",
        type=number_in(float, 1e-6),
        nargs="+",
        default=[math.inf],
        help="a second; several sweep (inf)",
    )
    add("--max-concurrency", type=count, nargs="+", default=[None], help="several sweep")
    add("--seed", type=int, default=1, help="(1)")
    add("--warmup-requests", type=number_in(int, 0), default=1, help="(1)")
    add("--flush-cache", action="store_true", help="after the warm-up")
    add("--extra-request-body", type=json_object, default={}, help="JSON, merged into each request")
    add("--disable-tqdm", action="store_true")
    add("--output-file", type=Path, help="JSONL, a line for each run (BACKEND_MMDD.jsonl)")
    add("--plot", type=Path, help="draw the output file's runs into this SVG or PNG")
    add("--results", type=Path, nargs="+", help="send nothing, and draw these files")
    return parser


async def _server_info(http: aiohttp.ClientSession) -> dict[str, Any]:
    with suppress(*remote.FAILURES, ValueError):
        return await remote.get_json(http, "server_info")
    return {}


async def _warm_up(
    http: aiohttp.ClientSession, client: Client, args: Namespace, prompt: Prompt
) -> None:
    for _ in range(args.warmup_requests):
        if error := (await client.send(prompt._replace(output=min(prompt.output, 32)))).error:
            raise StartupError(f"the warm-up request failed: {error}")
    if args.flush_cache:
        async with http.post("flush_cache") as response:
            if not response.ok:
                raise StartupError(f"/flush_cache gave status {response.status}")


def _summarize(traces: list[Trace], duration: float, tokenizer: Tokenizer) -> Figures:
    errors = Counter(t.error for t in traces if t.error)
    good = [t for t in traces if not t.error]
    for error, count in errors.most_common():
        print(f"Failed requests: {count} with {error}")
    if not good:
        raise StartupError("every request failed")
    again = tokenizer.encode_batch(["".join(t.texts) for t in good], add_special_tokens=False)
    rest = {"total_output_tokens_retokenized": sum(map(len, again)), "failed": errors.total()}
    return figures_of(good, duration) | rest | {"errors": errors}


async def _run_once(
    http: aiohttp.ClientSession, client: Client, args: Namespace, tokenizer: Tokenizer,
    seed: int, rate: float, concurrency: int | None,
) -> Figures:  # fmt: skip
    prompts = make_prompts(args, tokenizer, seed)
    if "chat" in ROUTES[args.backend]:  # it takes no token ids
        prompts = [
            p._replace(content=tokenizer.decode(p.content)) if isinstance(p.content, list) else p
            for p in prompts
        ]
    await _warm_up(http, client, args, prompts[0])
    gc.freeze()
    gc.set_threshold(50_000)
    with tqdm(total=len(prompts), unit="request", disable=args.disable_tqdm) as bar:
        start = time.perf_counter()
        busy = time.thread_time()
        traces = await client.load(prompts, rate, concurrency, seed, bar.update)
        duration = time.perf_counter() - start
        busy = time.thread_time() - busy
    if busy > BUSY * duration:
        print(f"Warning: this client was {busy / duration:.0%} busy, so it may be the limit.")
    info = await _server_info(http)
    return _summarize(traces, duration, tokenizer) | {
        "backend": args.backend,
        "dataset_name": args.dataset_name,
        "request_rate": None if rate == math.inf else rate,
        "max_concurrency": concurrency,
        "accept_length": (info.get("internal_states") or [{}])[0].get("avg_spec_accept_length"),
        "server_info": info,
    }


async def _run(args: Namespace) -> int:
    """Returns the count of failed requests. Each run of a sweep has a seed of its own."""
    async with remote.session(args) as http:
        model = await remote.model_name(http, args)
        failed = 0
        info = await _server_info(http)
        words = args.tokenizer or info.get("tokenizer_path") or info.get("model_path") or model
        tokenizer = load_backend(model_folder(words))
        client = Client(http, ROUTES[args.backend], model, args.extra_request_body)
        loads = itertools.product(args.request_rate, args.max_concurrency)
        for seed, load in enumerate(loads, args.seed):
            print_report(figures := await _run_once(http, client, args, tokenizer, seed, *load))
            append_record(args.output_file, figures)
            failed += figures["failed"]
        return failed


def main(arguments: list[str] | None) -> None:
    args = _parser().parse_args(arguments)
    failed = 0
    args.output_file = args.output_file or Path(f"{args.backend}_{time.strftime('%m%d')}.jsonl")
    if not args.results:
        raise_file_limit()
        failed = uvloop.run(_run(args))
    if args.plot or args.results:
        draw_chart(args.results or [args.output_file], args.plot or Path("serving.svg"))
    if failed:
        raise StartupError(f"{failed} requests failed")
