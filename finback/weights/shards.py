"""The piece of a weight that a rank needs, and the stored tensors that hold it."""

from typing import NamedTuple

from finback.arrays import cdiv
from finback.config import StartupError

FLOATS = ("BF16", "F16", "F32")


class StoredSlice(NamedTuple):
    """A slice of a checkpoint's tensor, and the shapes and types that the tensor may have."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...] = FLOATS
    where: tuple[slice, ...] = ()  # if empty, all of it, flattened

    def transposed(self) -> "StoredSlice":
        """For a matrix that is stored as [inputs, outputs]."""
        rows, columns = (*self.where, slice(None))[:2]
        return self._replace(shapes=(self.shapes[0][::-1],), where=(columns, rows))


class Shard(NamedTuple):
    """`length` rows or columns, from `start`, of the weight with this name and shape."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int

    @staticmethod
    def whole(name: str, *shape: int) -> "Shard":
        return Shard(name, shape, axis=0, start=0, length=shape[0])

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def size(self) -> tuple[int, ...]:
        """Its own shape."""
        return (*self.shape[: self.axis], self.length, *self.shape[self.axis + 1 :])

    def split(self, pieces: int, index: int) -> "Shard":
        length = self.length // pieces
        return self._replace(start=self.start + index * length, length=length)

    def bias(self) -> "Shard":
        return self._replace(name=f"{self.module}.bias", shape=self.shape[:1])

    def stored(
        self, suffix: str = "", dtypes: tuple[str, ...] = FLOATS, per: tuple[int, int] = (1, 1)
    ) -> StoredSlice:
        """Its part of the module's tensor that has one element `per` so many rows and columns."""
        block = per[self.axis]
        end = self.start + self.length
        if self.start % block or (end % block and end < self.shape[self.axis]):
            raise StartupError(
                f"a rank's share of {self.module} would cut a block of {block}: lower --tp"
            )
        name = f"{self.module}.{suffix}" if suffix else self.name
        shape = tuple(cdiv(size, each) for size, each in zip(self.shape, per, strict=False))
        where = (*[slice(None)] * self.axis, slice(self.start // block, cdiv(end, block)))
        return StoredSlice(name, (shape,), dtypes, where)
