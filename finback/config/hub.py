"""Finding a checkpoint's folder, on disk or on the Hugging Face hub."""

from functools import cache
from http import HTTPStatus
from pathlib import Path

from finback.config import tiktoken
from finback.config.files import StartupError

TEXT_FILES = ["*.json", "*.jinja", tiktoken.FILE]


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    # The hub's client wraps some refusals in an error about the cache.
    refusal = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = refusal.response.status_code if isinstance(refusal, errors.HfHubHTTPError) else None
    if isinstance(refusal, errors.GatedRepoError):
        return f"{name} is gated: ask for access on the hub, and set HF_TOKEN to your token"
    if isinstance(refusal, errors.RepositoryNotFoundError):
        return f"{name} is not a folder, nor a model on the hub. If it is private, set HF_TOKEN"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the hub refused {name} with {status}: set HF_TOKEN to a token that may read it"
    cause = str(error).strip().partition("\n")[0]
    return f"{name} is not a folder, and the hub gave: {cause}"


@cache
def model_folder(
    name: str, revision: str | None = None, download_dir: str | None = None, weights: bool = False
) -> Path:
    """The folder `name`, or the hub's copy of that id, fetched if it is not cached."""
    if is_folder(name):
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
                ignore_patterns=["*/*.json", "*/*.safetensors", "consolidated*"],
            )
        )
    except Exception as error:
        raise StartupError(_explain(name, error)) from error
