"""The `finback` command."""

import argparse
import sys

from finback import __version__, launch_server


def main() -> None:
    parser = argparse.ArgumentParser(prog="finback", description="An LLM serving engine.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=["serve"], help="`finback serve --help` lists its flags")
    parser.parse_args(sys.argv[1:2])
    launch_server.main(sys.argv[2:])


if __name__ == "__main__":
    main()
