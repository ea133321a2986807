"""Measure what the largest requests cost the frontend's other callers.

    python -m tests.server.stalls [WORD ...]

It runs the cases whose names hold a word, or all of them, each in a fresh server with the scripted
engine. A stall is the time between two ticks of a 1 ms timer on the loop, and memory is the growth
of the peak resident size. Run it on an idle machine.
"""

import asyncio
import gc
import json
import re
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from finback.server.http import body, serve
from tests.scripted import scripted

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CONTEXT = 2**20
MIB = 2**20
ROOM = body.MAX_BODY_BYTES - 2**12  # for a case's text
SCORED = {"echo": True, "logprobs": 0}
QUESTION = {"role": "user", "content": "Hi"}


def words(size):
    return "word " * (size // 5)


def wide(size):
    """Its emoji makes each character take four bytes in Python."""
    return words(size) + "🌍"


def ids(count):
    return [10_000 + index % 30_000 for index in range(count)]


def asking(text):
    return {"messages": [QUESTION | {"content": text}], "max_tokens": 1}


def tool(number):
    return {"type": "function", "function": {"name": f"f{number}", "description": words(200)}}


def calling_with(**arguments):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "done"}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": [QUESTION, *turns], "max_tokens": 1}


CASES = {
    "a chat of a million tokens": lambda: (CHAT, asking(words(5 * 10**6))),
    "a million ids": lambda: (COMPLETIONS, {"prompt": ids(10**6)}),
    "a million ids, scored": lambda: (COMPLETIONS, {"prompt": ids(10**6)} | SCORED),
    "a million tokens, scored": lambda: (COMPLETIONS, {"prompt": words(5 * 10**6)} | SCORED),
    "128 choices with logprobs": lambda: (
        CHAT,
        {"messages": [QUESTION], "n": 128, "logprobs": True, "top_logprobs": 20},
    ),
    "tiny messages": lambda: (CHAT, {"messages": [QUESTION | {"content": words(80)}] * 52_000}),
    "tiny tools": lambda: (CHAT, asking("Hi") | {"tools": list(map(tool, range(28_000)))}),
    "ASCII text": lambda: (CHAT, asking(words(ROOM))),
    "escapes": lambda: (CHAT, asking("a\n" * (ROOM // 3))),
    "wide text": lambda: (CHAT, asking(wide(ROOM))),
    "wide text as a prompt": lambda: (COMPLETIONS, {"prompt": wide(ROOM)}),
    "wide text in a call": lambda: ("/v1/messages", calling_with(text=wide(ROOM))),
    "wide text, counted": lambda: ("/v1/messages/count_tokens", asking(wide(ROOM))),
    "4 million ids": lambda: (COMPLETIONS, {"prompt": ids(4 * 10**6)}),
    "both in a call": lambda: (
        "/v1/messages",
        calling_with(ids=ids(4 * 10**6), text=wide(ROOM - 24 * 10**6)),
    ),
}


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def post(port, request):
    """Returns the status. A bare socket, so that the client holds neither the GIL nor memory."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request)
        status = int(connection.recv(100).split()[1])
        while connection.recv(MIB):
            pass
    return status


def measure(request):
    longest = 0.0

    async def tick():
        nonlocal longest
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - before)

    with scripted(CONTEXT) as server:
        server.say(" a" * 800, group=50)
        server.call(CHAT, **asking("Hi"))
        gc.freeze()
        gc.set_threshold(*serve.GC_THRESHOLDS)
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before = peak_resident_bytes()
        ticking = asyncio.run_coroutine_threadsafe(tick(), server.server.servers[0].get_loop())
        status = post(server.base_url.port, request)
        time.sleep(0.2)  # freeing the request counts too
        ticking.cancel()
        return status, longest, peak_resident_bytes() - before


def main(chosen):
    for name, case in CASES.items():
        if chosen and not any(word in name for word in chosen):
            continue
        route, fields = case()
        sent = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        head = f"POST {route} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(sent)}\r\n\r\n"
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
            status, stall, memory = process.submit(measure, head.encode() + sent).result()
        figures = f"stall {stall:.2f} s, memory {memory / MIB:4.0f} MiB"
        print(f"{name:28} {len(sent) / MIB:4.1f} MiB, status {status}: {figures}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
