"""Where weights come from: named tensors that can be read in slices. Checkpoints are one source."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from finback.config import StartupError, read_json

Index = tuple[int | slice, ...]


class SourceTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str:
        """As safetensors spells it: "BF16", "F8_E4M3"."""

    def read(self, index: Index) -> Tensor:
        """An empty index reads it all."""


Source = Mapping[str, SourceTensor]


class _FileTensor(NamedTuple):
    file: Any
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    @property
    def dtype(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    def read(self, index: Index) -> Tensor:
        return self.file.get_slice(self.name)[index] if index else self.file.get_tensor(self.name)


def _checkpoint_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise StartupError(f"{index} lacks its weight_map")
        return [folder / name for name in sorted(set(names.values()))]
    single = folder / "model.safetensors"
    paths = [single] if single.exists() else sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise StartupError(f"{folder} holds no safetensors files")
    return paths


def open_checkpoint(folder: Path, files: ExitStack) -> Source:
    """The tensors of a folder's safetensors files. They can be read until `files` closes."""
    tensors: dict[str, SourceTensor] = {}
    for path in _checkpoint_files(folder):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"the shard {path} is missing or damaged: {error}") from error
        for name in file.keys():  # noqa: SIM118 (the file is not iterable)
            if name in tensors:
                raise StartupError(f"{name} is stored twice, the second time in {path}")
            tensors[name] = _FileTensor(file, name)
    return tensors
