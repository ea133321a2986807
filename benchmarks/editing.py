"""The accepted length of n-gram drafts when a chat model edits a text.

    python -m benchmarks.editing [--port 30000]

The server must be fresh, with --speculative-algorithm NGRAM.
"""

import argparse
import asyncio

from finback.tools import remote

TEXT = (
    "The ferry leaves the north pier at seven each morning. It carries about forty cars and two "
    "hundred pasengers, and the crossing takes ninety minutes when the sea is calm. In winter the "
    "timetable is shorter, and the last boat returns before dark. Tickets are sold at the harbour "
    "office, but cars must be booked a day ahed. Dogs may travel on the open deck if they are kept "
    "on a lead."
)
TASKS = [
    "Fix the spelling mistakes in this text, and give the whole text back.",
    "Rewrite this text with 'ship' in place of 'ferry'. Change nothing else.",
    "Put this text into the past tense.",
]


async def main(args: argparse.Namespace) -> None:
    async with remote.session(args) as http:
        for task in TASKS:
            messages = [{"role": "user", "content": f"{task}\n\n{TEXT}"}]
            body = {"messages": messages, "temperature": 0, "max_tokens": 150}
            async with http.post("v1/chat/completions", json=body) as response:
                await remote.check_status(response)
                print((await response.json())["choices"][0]["message"]["content"], end="\n\n")
        (state,) = (await remote.get_json(http, "server_info"))["internal_states"]
        print(f"Tokens a step: {state['avg_spec_accept_length']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    remote.add_address_flags(parser)
    asyncio.run(main(parser.parse_args()))
