"""What a block of a layer divides among ranks."""

from typing import NamedTuple


class Partition(NamedTuple):
    """`size` things that `num_ranks` ranks must share equally."""

    what: str  # in the plural, for messages
    size: int
    num_ranks: int
    # For channels: a projection that has them as inputs, named within its block. If it is
    # quantised, a rank's shard must hold whole groups of them.
    projection: str | None = None
    may_be_unequal: bool = False  # the ranks' numbers of those groups
