"""The piece of a weight that a rank needs, and the stored tensors that hold it."""

from typing import NamedTuple

from finback.config import StartupError

FLOATS = ("BF16", "F16", "F32")


class Stored(NamedTuple):
    """A slice of a checkpoint's tensor, and the shapes and types that the tensor may have."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...] = FLOATS
    where: tuple[slice, ...] = ()


class Shard(NamedTuple):
    """`length` rows or columns, from `start`, of the weight with this name and shape."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int

    @staticmethod
    def whole(name: str, *shape: int) -> "Shard":
        return Shard(name, shape, 0, 0, shape[0])

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def size(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.length, *self.shape[self.axis + 1 :])

    def split(self, pieces: int, index: int) -> "Shard":
        length = self.length // pieces
        return self._replace(start=self.start + index * length, length=length)

    def bias(self) -> "Shard":
        return self._replace(name=f"{self.module}.bias", shape=self.shape[:1])

    def stored(
        self, suffix: str = "", dtypes: tuple[str, ...] = FLOATS, per: tuple[int, int] = (1, 1)
    ) -> Stored:
        """This part of the module's tensor that has one element `per` so many rows and columns."""
        step, end = per[self.axis], self.start + self.length
        if self.start % step or (end % step and end < self.shape[self.axis]):
            raise StartupError(
                f"a rank's share of {self.module} would cut a block of {step}: lower --tp"
            )
        shape = tuple(-(-size // each) for size, each in zip(self.shape, per, strict=False))
        index = (*[slice(None)] * self.axis, slice(self.start // step, -(-end // step)))
        return Stored(f"{self.module}.{suffix}" if suffix else self.name, (shape,), dtypes, index)


def transposed(stored: Stored) -> Stored:
    index = (*stored.where, slice(None))[:2]
    return stored._replace(shapes=(stored.shapes[0][::-1],), where=index[::-1])
