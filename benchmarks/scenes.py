"""`race` with further workloads, for agents' traffic and long prompts. It takes the same arguments.

    python -m benchmarks.scenes --only agent,arrivals -- python -m finback.launch_server ...

Figures stay comparable only while each scene draws the same random numbers in the same order.
"""

import asyncio
import json
import time
from typing import Any, NamedTuple

import numpy as np
from aiohttp import ClientSession
from numpy.random import Generator
from numpy.typing import ArrayLike

from benchmarks import race

WORKLOADS = race.WORKLOADS | {
    "rag": race.Workload([(2777, 61)] * 100, 50),
    "long32k": race.Workload([(31000, 64)] * 2, 1),
}


class Answer(NamedTuple):
    times: np.ndarray  # of each chunk with text, in seconds from the request's start
    text: str


async def stream(http: ClientSession, ids: list[int], count: int, **fields: Any) -> Answer:
    body = {"model": "any", "prompt": ids, "max_tokens": count, "ignore_eos": True,
            "temperature": 0, "stream": True} | fields  # fmt: skip
    times = []
    text = ""
    start = time.perf_counter()
    async with http.post("/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {") and race.HAS_TEXT.search(line):
                times.append(time.perf_counter() - start)
                text += json.loads(line[6:])["choices"][0]["text"]
    return Answer(np.array(times), text)


def percentile_ms(seconds: ArrayLike, percentile: int) -> float:
    return round(1000 * float(np.percentile(seconds, percentile)), 1)


def gaps_between_chunks(answers: list[Answer]) -> np.ndarray:
    return np.concatenate([np.diff(answer.times) for answer in answers])


def tokens(rng: Generator, count: int) -> list[int]:
    return rng.integers(10, race.VOCAB, count).tolist()


async def conversations(
    http: ClientSession, rng: Generator, count: int, turns: int,
    *, shared: int, own: int, growth: int, output: int,
) -> dict:  # fmt: skip
    """Each turn sends all that came before, and `growth` more tokens."""
    firsts = []
    prefix = tokens(rng, shared)

    async def talk(ids: list[int], additions: list[list[int]]) -> None:
        for addition in additions:
            answer = await stream(http, ids, output)
            firsts.append(answer.times[0])
            ids = ids + addition

    talks = [
        (prefix + tokens(rng, own), [tokens(rng, growth) for _ in range(turns)])
        for _ in range(count)
    ]
    start = time.perf_counter()
    await asyncio.gather(*(talk(*each) for each in talks))
    rate = count * turns * output / (time.perf_counter() - start)
    return {"out_tok_s": round(rate), "ttft_ms": percentile_ms(firsts, 50)}


async def agent(http: ClientSession, rng: Generator) -> dict:
    """Long conversations that share nothing, and grow with each turn."""
    return await conversations(http, rng, 24, 6, shared=0, own=14000, growth=900, output=120)


async def overflow(http: ClientSession, rng: Generator) -> dict:
    """Start the server with --max-total-tokens 400000: the conversations need about twice that."""
    return await conversations(http, rng, 32, 6, shared=8192, own=16384, growth=1536, output=128)


async def arrivals(http: ClientSession, rng: Generator) -> dict:
    """Chat lengths at 20 requests a second."""

    async def one(delay: float, ids: list[int], count: int) -> Answer:
        await asyncio.sleep(delay)
        return await stream(http, ids, min(count, 300))

    delays = rng.exponential(1 / 20, 160).cumsum()
    requests = [
        one(delay, tokens(rng, prompt), output)
        for delay, (prompt, output) in zip(delays, race.chat_lengths(160), strict=True)
    ]
    answers = await asyncio.gather(*requests)
    firsts = [answer.times[0] for answer in answers]
    gaps = gaps_between_chunks(answers)
    return {
        "ttft_ms": percentile_ms(firsts, 50),
        "ttft_p99_ms": percentile_ms(firsts, 99),
        "itl_ms": percentile_ms(gaps, 50),
        "itl_p99_ms": percentile_ms(gaps, 99),
    }


async def intruder(http: ClientSession, rng: Generator) -> dict:
    """A 120,000-token prompt arrives among 8 streams, and a short request 0.3 s after it."""
    streams = [asyncio.create_task(stream(http, tokens(rng, 200), 250)) for _ in range(8)]
    huge = tokens(rng, 120_000)
    await asyncio.sleep(0.3)
    intruding = asyncio.create_task(stream(http, huge, 2))
    await asyncio.sleep(0.3)
    short = await stream(http, tokens(rng, 100), 2)
    gaps = gaps_between_chunks(await asyncio.gather(*streams))
    long = await intruding
    return {
        "long_ttft_ms": percentile_ms(long.times[0], 50),
        "short_ttft_ms": percentile_ms(short.times[0], 50),
        "worst_gap_ms": percentile_ms(gaps, 100),
    }


async def penalised(http: ClientSession, rng: Generator) -> dict:
    """256 requests behind one cached prefix of 8,000, with and without a repetition penalty."""
    rates = {}
    prefix = tokens(rng, 8000)
    await stream(http, prefix, 1)
    for name, penalty in (("plain_tok_s", 1.0), ("out_tok_s", 1.05)):
        prompts = [prefix + tokens(rng, 16) for _ in range(256)]
        start = time.perf_counter()
        await asyncio.gather(*(stream(http, p, 100, repetition_penalty=penalty) for p in prompts))
        rates[name] = round(256 * 100 / (time.perf_counter() - start))
    return rates


async def same(http: ClientSession, rng: Generator) -> dict:
    """How many different greedy answers one prompt gets, among changing neighbours."""
    texts = set()
    prompt = tokens(rng, 300)
    for others in (0, 0, 1, 3, 9, 20, 40, 100):
        noise = [stream(http, tokens(rng, int(rng.integers(20, 400))), 64) for _ in range(others)]
        answer, *_ = await asyncio.gather(stream(http, prompt, 64), *noise)
        texts.add(answer.text)
    return {"runs": 8, "different_answers": len(texts)}


SCENES = {each.__name__: each for each in (agent, overflow, arrivals, intruder, penalised, same)}


async def measure(http: ClientSession, name: str) -> dict:
    try:
        if name not in SCENES:
            return await race.run(http, name, WORKLOADS)
        return {"workload": name} | await SCENES[name](http, np.random.default_rng(len(name)))
    except Exception as error:  # the other workloads still count
        return {"workload": name, "error": repr(error)[:200]}


if __name__ == "__main__":
    race.main(measure, [*WORKLOADS, *SCENES], __doc__)
