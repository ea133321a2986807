"""finback: an OpenAI-compatible serving engine for DeepSeek and Llama."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finback.server.embedded import Engine

__version__ = "0.1.0"
__all__ = ["Engine"]


def __getattr__(name: str) -> Any:
    """Imported on first use, as the ranks and `--help` do not need the frontend."""
    if name != "Engine":
        raise AttributeError(f"module 'finback' has no attribute {name!r}")
    from finback.server.embedded import Engine

    return Engine
