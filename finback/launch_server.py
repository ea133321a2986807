"""`python -m finback.launch_server`, which `finback serve` also runs."""

import sys

from finback.config import StartupError
from finback.engine.processes import Ranks
from finback.server.flags import parse_options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    try:
        shape = options.shape()
        ranks = Ranks(options)
        try:
            from finback.server.lifecycle import serve  # imported while the ranks import torch

            failure = serve(options, shape, ranks)
        finally:
            ranks.stop()
    except StartupError as error:
        failure = str(error)
    except KeyboardInterrupt:
        failure = "interrupted while starting"
    sys.exit(failure and f"finback: {failure}")


if __name__ == "__main__":
    main()
