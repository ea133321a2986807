"""Reaching the server that a tool is to load or question."""

import os
from argparse import ArgumentParser, Namespace
from typing import Any

import aiohttp

from finback.config import StartupError

FAILURES = (aiohttp.ClientError, TimeoutError, OSError)
SILENCE_SECONDS = 6 * 3600  # a request may wait long in a queue, or think long


def add_address_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="(127.0.0.1)")
    parser.add_argument("--port", type=int, default=30000, help="(30000)")
    parser.add_argument("--base-url", help="in place of those two. Set OPENAI_API_KEY for a key")
    parser.add_argument("--model", help="default: the server's first")


def session(args: Namespace) -> aiohttp.ClientSession:
    host = args.host if "://" in args.host else f"http://{args.host}"
    url = (args.base_url or f"{host}:{args.port}").rstrip("/").removesuffix("/v1")
    key = os.environ.get("OPENAI_API_KEY") or os.environ.get("FINBACK_API_KEY")
    return aiohttp.ClientSession(
        (url if "://" in url else f"http://{url}") + "/",
        headers={"Authorization": f"Bearer {key}"} if key else None,
        # A server may close an idle connection just as it is reused, which would fail a request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=120, sock_read=SILENCE_SECONDS),
    )


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise aiohttp.ClientError(f"status {response.status}: {(await response.text())[:300]}")


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__


async def get_json(http: aiohttp.ClientSession, route: str) -> Any:
    async with http.get(route) as response:
        await check_status(response)
        return await response.json()


async def model_name(http: aiohttp.ClientSession, args: Namespace) -> str:
    try:
        return args.model or (await get_json(http, "v1/models"))["data"][0]["id"]
    except (*FAILURES, LookupError, ValueError) as error:
        raise StartupError(f"the server does not list its models: {describe(error)}") from error
