"""`python -m finback.launch_server`, which `finback serve` also runs."""

import sys

from finback.config import Options, StartupError
from finback.engine.cluster.launcher import Ranks, run_member
from finback.logs import set_up_logging
from finback.server.flags import parse_options


def _run_first_node(options: Options) -> str | None:
    config = options.model_config()
    failure = None
    ranks = Ranks(options)
    try:
        from finback.server.http.serve import serve  # imported while the ranks import torch

        failure = serve(options, config, ranks)
    except BaseException as error:
        failure = str(error) or "interrupted while starting"
        raise
    finally:
        ranks.stop(failure)
    return failure


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    set_up_logging(options.log_level)
    try:
        failure = (run_member if options.node_rank else _run_first_node)(options)
    except StartupError as error:
        failure = str(error)
    except KeyboardInterrupt:
        failure = "interrupted while starting"
    sys.exit(failure and f"finback: {failure}")


if __name__ == "__main__":
    main()
