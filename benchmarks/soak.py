"""Send a server mixed, broken and abandoned requests, then check that it is as good as new.

    python -m benchmarks.soak [--requests 100000] -- --model-path FOLDER

The pool is made small enough to force retractions. The exit status says whether every answer
repeated, the gauges read zero, the whole pool is usable, and memory grew under 5% after warm-up.
Answers repeat exactly only in float32. With a host tier, it prints how many tokens came from there.
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import aiohttp

POOL = 1024
CLIENTS = 48
ROUTE = "/v1/completions"
MISTAKES = [{"prompt": [-1]}, {"prompt": [5] * POOL}, {"top_p": 7}, {"n": 0}, {"stop": 3}]


def private_pages(pid: int) -> int:
    """Of a process and its children. Mapped files come and go with the page cache."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    _, resident, mapped, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return resident - mapped + sum(private_pages(int(child)) for child in children)


def request_body(variant: int) -> dict:
    """There are few variants, so that each answer can be compared with its earlier ones."""
    rng = random.Random(variant)
    prefix = [10 + variant % 5] * rng.choice([0, 0, 64, 130])
    body = {"prompt": prefix + rng.choices(range(10, 200), k=rng.randint(1, 63))}
    extras = [{}, {"n": 2}, {"echo": True, "logprobs": 2}, {"frequency_penalty": 1}, {"stop": "7"}]
    sampling = {"temperature": rng.choice([0, 1]), "seed": variant}
    return body | sampling | {"max_tokens": rng.randint(0, 12)} | rng.choice(extras)


async def one_request(http: aiohttp.ClientSession, rng: random.Random, answers: dict) -> str:
    variant = rng.randrange(500)
    chance = rng.random()
    body = request_body(variant)
    if chance < 0.1:
        async with http.post(ROUTE, json=body | rng.choice(MISTAKES)) as reply:
            return "refused" if reply.status == 400 else "WRONG"
    if chance < 0.2:
        async with http.post(ROUTE, json=body | {"stream": True, "max_tokens": 500}) as reply:
            if chance < 0.15:
                await reply.content.readline()
            reply.close()
            return "abandoned"
    async with http.post(ROUTE, json=body) as reply:
        texts = [choice["text"] for choice in (await reply.json())["choices"]]
    return "answered" if answers.setdefault(variant, texts) == texts else "WRONG"


async def soak(url: str, pid: int, requests: int) -> bool:
    rng = random.Random(0)
    answers = {}
    outcomes = Counter()
    async with aiohttp.ClientSession(url) as http:

        async def client(until: int) -> None:
            while outcomes.total() < until:
                outcomes.update([await one_request(http, rng, answers)])

        memory = []
        for tenth in range(1, 11):
            await asyncio.gather(*(client(requests * tenth // 10) for _ in range(CLIENTS)))
            memory.append(private_pages(pid))
            print(f"{dict(outcomes)}, memory {memory[-1] / memory[0] - 1:+.1%}", flush=True)
        await asyncio.sleep(2)
        page = await (await http.get("/metrics")).text()
        metrics = dict(re.findall(r"(?m)^finback:((?:num|load_back)_\w+)\{.*\} (\S+)", page))
        body = {"prompt": [7] * (POOL - 1), "max_tokens": 1}
        whole_pool = (await asyncio.wait_for(http.post(ROUTE, json=body), 60)).status == 200
    print(metrics, f"whole pool usable: {whole_pool}")
    held = any(
        float(metrics[f"num_{name}"]) for name in ("running_reqs", "queue_reqs", "used_tokens")
    )
    return whole_pool and not held and not outcomes["WRONG"] and memory[-1] < 1.05 * memory[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()
    command = [sys.executable, "-m", "finback.launch_server", "--port=0", "--log-level=warning"]
    command += [f"--max-total-tokens={POOL}", "--schedule-conservativeness=0", *args.flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (url := re.search(r"http://\S+\d", server.stdout.readline())):
                sys.exit("the server did not come up")
            sound = asyncio.run(soak(url[0], server.pid, args.requests))
        finally:
            server.kill()
    sys.exit(not sound)


if __name__ == "__main__":
    main()
