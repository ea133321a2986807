"""A server that streams at a known pace, as a program: `python -m tests.paced FIRST GAP`.

It prints its port. Every fifth request of /v1/completions fails if the body has "flaky".
"""

import asyncio
import itertools
import json
import socket
import sys

import uvloop
from aiohttp import web

TURNS = itertools.count(1)


def chunk(route, count, last):
    if route == "/generate":
        return {
            "text": " t5" * count,
            "meta_info": {"completion_tokens": count, "finish_reason": last or None},
        }
    return {"choices": [{"text": " t5", "finish_reason": "length" if last else None}]}


async def stream(request):
    body, loop = await request.json(), asyncio.get_running_loop()
    if body.get("flaky") and next(TURNS) % 5 == 0:
        return web.Response(status=503, text="full")
    tokens = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
    step = body.get("step", 1)
    response, start = web.StreamResponse(), loop.time()
    await response.prepare(request)
    for count in range(1, tokens + 1, step):
        await asyncio.sleep(start + FIRST + (count - 1) * GAP - loop.time())
        await response.write(
            b"data: %b\n\n" % json.dumps(chunk(request.path, count, count == tokens)).encode()
        )
    await response.write(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    FIRST, GAP = map(float, sys.argv[1:])
    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=4096)
    app.add_routes([web.post("/generate", stream), web.post("/v1/completions", stream)])
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, backlog=4096, loop=uvloop.new_event_loop())
