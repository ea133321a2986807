"""Finding a checkpoint's folder, on disk or on the Hugging Face hub."""

from functools import cache
from pathlib import Path

from finback.config.files import StartupError

TEXT_FILES = ["*.json", "*.jinja"]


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
