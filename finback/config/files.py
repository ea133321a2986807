"""Finding a checkpoint's folder and reading its text files."""

import json
from functools import cache
from pathlib import Path
from typing import Any

TEXT_FILES = ["*.json", "*.jinja"]


class StartupError(Exception):
    """A cause that the operator can mend. It is shown as one line, with no traceback."""


@cache
def model_folder(
    name: str, revision: str | None = None, download_dir: str | None = None, weights: bool = False
) -> Path:
    """The folder `name`, or the hub's copy of that id, fetched if it is not cached."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import snapshot_download, utils  # slow, and folders do not need it

    (utils.enable_progress_bars if weights else utils.disable_progress_bars)()
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=TEXT_FILES + ["*.safetensors"] * weights,
                ignore_patterns=["*/*", "consolidated*"],
            )
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is not a folder, and the hub gave: {cause}") from error


def read_text(path: Path) -> str:
    try:
        # As bytes first: Windows tools write UTF-16, or UTF-8 with a byte-order mark.
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
