"""The `finback` command."""

import argparse
import sys

from finback import __version__, launch_server, tools

TOOLS = ["bench_serving", "bench_one_batch", "run_eval", "check_env", "plan"]
OTHER_NAMES = {
    "launch_server": "serve",
    "bench_latency": "bench_one_batch",
    "test.run_eval": "run_eval",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="finback", description="An LLM serving engine.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command",
        type=lambda name: OTHER_NAMES.get(name, name),
        choices=["serve", *TOOLS],
        help="`finback COMMAND --help` lists its flags",
    )
    if (command := parser.parse_args(sys.argv[1:2]).command) == "serve":
        launch_server.main(sys.argv[2:])
    else:
        tools.run(command, sys.argv[2:])


if __name__ == "__main__":
    main()
