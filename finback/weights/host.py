"""Host memory for weights that no GPU has room for. A node holds them once, for all its ranks."""

import math
import mmap
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config import StartupError
from finback.config.roofline import GIB

HUGE_PAGE = 2**21  # bytes


def host_buffer(nbytes: int, file: int | None = None, offset: int = 0) -> mmap.mmap:
    """In huge pages where the kernel grants them. Without a file it is the process's own."""
    if file is None:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    else:
        memory = mmap.mmap(file, nbytes, flags=mmap.MAP_SHARED, offset=offset)
    with suppress(OSError):  # from a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def pin(tensor: Tensor) -> None:
    """Let the current GPU reach it. Torch's pinned allocator would round up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    storage = tensor.untyped_storage()  # a view in another dtype keeps it, but not the tensor
    weakref.finalize(storage, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False


@dataclass
class NodeMemory:
    """Every rank asks for the same tensors in the same order, and so gets the same bytes.

    Each loads a share of their rows. The server takes no request until all ranks have loaded.
    """

    file: int | None = None  # a memfd that the ranks inherit. A rank that is alone needs none
    rank: int = 0  # among those of the node
    ranks: int = 1
    nbytes: int = 0
    _end: int = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, reader: torch.device) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        self.nbytes += nbytes
        if reader.type == "meta":
            return torch.empty(shape, dtype=dtype, device=reader)
        offset = self._end
        self._end += cdiv(nbytes, HUGE_PAGE) * HUGE_PAGE
        if self.file is not None:  # unlike ftruncate, this never undoes a quicker rank's growth
            os.posix_fallocate(self.file, self._end - 1, 1)
        memory = host_buffer(nbytes, self.file, offset)
        tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
        if reader.type == "cuda":
            try:
                pin(tensor)
            except RuntimeError as error:
                raise StartupError(
                    f"the driver will not pin {nbytes / GIB:.1f} GiB of host memory, in which the "
                    f"GPUs must read this model's tables: {error}"
                ) from error
        return tensor
