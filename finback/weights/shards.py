"""The piece of a weight that a rank needs, and the stored tensors that hold it."""

from typing import NamedTuple

from finback.arrays import cdiv
from finback.config import StartupError
from finback.weights.source import Index

FLOATS = ("BF16", "F16", "F32")


class StoredSlice(NamedTuple):
    """A slice of a checkpoint's tensor, and the shapes and types that the tensor may have."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...] = FLOATS
    where: Index = ()  # if empty, all of it, flattened

    def transposed(self) -> "StoredSlice":
        """For a matrix that is stored as [inputs, outputs]."""
        rows, columns = (*self.where, slice(None))[:2]
        return self._replace(shapes=(self.shapes[0][::-1],), where=(columns, rows))


class Stack(NamedTuple):
    """One expert's projection, in tensors that hold every expert's, as gpt-oss stores them.

    The gate's rows and up's alternate in one tensor. An unquantised weight is stored as
    [experts, inputs, outputs], and all else with the outputs before the inputs.
    """

    name: str  # of the unquantised tensor. The others add `_bias`, `_blocks` or `_scales`
    num_experts: int
    expert: int
    first_row: int = 0
    row_step: int = 1

    def locate(self, alone: StoredSlice, suffix: str) -> StoredSlice:
        """Where that lies which would be `alone` if the projection were stored by itself."""
        height, *widths = alone.shapes[0]
        rows, *columns = alone.where
        assert isinstance(rows, slice)
        start, stop, _ = rows.indices(height)
        step = self.row_step
        found = alone._replace(
            name=f"{self.name}_{suffix}" if suffix else self.name,
            shapes=((height * step, *widths),),
            where=(slice(self.first_row + start * step, stop * step, step), *columns),
        )
        if not suffix:
            found = found.transposed()
        shape = (self.num_experts, *found.shapes[0])
        return found._replace(shapes=(shape,), where=(self.expert, *found.where))


class Shard(NamedTuple):
    """`length` rows or columns, from `start`, of the weight with this name and shape."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int
    stack: Stack | None = None  # where it is stored, if not under its own name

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

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored as [inputs, outputs], if unquantised."""
        return self.stack is not None and len(self.shape) == 2

    def split(self, pieces: int, index: int, block: int = 1) -> "Shard":
        """Pieces are whole blocks. If those do not divide evenly, no piece exceeds the first."""
        blocks = cdiv(self.length, block)
        start = cdiv(blocks * index, pieces) * block
        end = min(cdiv(blocks * (index + 1), pieces) * block, self.length)
        return self._replace(start=self.start + start, length=end - start)

    def bias(self) -> "Shard":
        """Ranks that split the inputs sum their results, so each adds its own part of the bias."""
        outputs = self.shape[0]
        start = outputs * self.start // self.shape[self.axis]
        end = outputs * (self.start + self.length) // self.shape[self.axis]
        return Shard(f"{self.module}.bias", (outputs,), 0, start, end - start, self.stack)

    def stored(
        self, suffix: str = "", dtypes: tuple[str, ...] = FLOATS, per: tuple[int, int] = (1, 1)
    ) -> StoredSlice:
        """Its part of the module's tensor that has one element `per` so many rows and columns."""
        if self.shape == (1,):  # exporters store one number with an axis or without
            return StoredSlice(self.name, ((), (1,)), dtypes)
        block = per[self.axis]
        end = self.start + self.length
        if self.start % block or (end % block and end < self.shape[self.axis]):
            raise StartupError(
                f"a rank's share of {self.module} would cut a block of {block}: lower --tp"
            )
        name = f"{self.module}.{suffix}" if suffix else self.name
        shape = tuple(cdiv(size, each) for size, each in zip(self.shape, per, strict=False))
        where = (*[slice(None)] * self.axis, slice(self.start // block, cdiv(end, block)))
        alone = StoredSlice(name, (shape,), dtypes, where)
        if self.stack:
            return self.stack.locate(alone, "bias" if len(shape) == 1 else suffix)
        return alone
