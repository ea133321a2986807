"""Commands for operators. Each has a `main`, and imports torch only after reading its flags."""

import sys
from importlib import import_module

from finback.config import StartupError

MODULES = {"bench_serving": "serving.main", "run_eval": "evals.main"}


def run(tool: str, arguments: list[str] | None = None) -> None:
    try:
        import_module(f"finback.tools.{MODULES.get(tool, tool)}").main(arguments)
    except StartupError as error:
        sys.exit(f"finback: {error}")
    except KeyboardInterrupt:
        sys.exit("finback: interrupted")
