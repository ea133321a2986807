"""Time the frontend on the turns of a long chat, from the body's bytes to the engine's message.

    python -m benchmarks.turns MODEL [--tokens 100000]

It needs only the model's config and tokenizer. The chat is Python's standard library, as the
results of an agent's tool calls.
"""

import argparse
import json
import statistics
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec

from finback.config import Options
from finback.engine.messages import Ready, encode_batch
from finback.server.api.chat import Chat
from finback.server.service import Service

RESULT_CHARACTERS = 4000
FURTHER_TURNS = 9
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


def turn(path: Path) -> list[dict]:
    function = {"name": "read", "arguments": json.dumps({"path": path.name})}
    call = {"id": path.stem, "type": "function", "function": function}
    result = path.read_text(errors="replace")[:RESULT_CHARACTERS]
    return [
        {"role": "assistant", "content": f"Now {path.name}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": path.stem, "content": result},
    ]


def timed(service: Service, messages: list[dict], salt: str) -> tuple[int, float]:
    """The prompt's tokens, and the milliseconds that it took."""
    body = msgspec.json.encode({"messages": messages, "tools": [TOOL], "cache_salt": salt})
    start = time.perf_counter()
    (job,) = Chat(service, 0, msgspec.json.decode(body)).jobs
    encode_batch([job.submit])
    return len(job.submit.prompt), 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=100_000)
    args = parser.parse_args()
    options = Options(args.model)
    engine = SimpleNamespace(ready=Ready(2 * args.tokens, 2 * args.tokens), failure=None)
    service = Service(options, options.model_config(), engine)

    files = iter(sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")))
    messages = [{"role": "user", "content": "Read the standard library."}]
    while timed(service, messages, "growing")[0] < args.tokens:
        messages += turn(next(files))
    tokens, first = timed(service, messages, "timed")
    further = []
    for _ in range(FURTHER_TURNS):
        messages += turn(next(files))
        further.append(timed(service, messages, "timed")[1])
    print(f"{tokens} tokens: {first:.1f} ms, then {statistics.median(further):.1f} ms a turn")


if __name__ == "__main__":
    main()
