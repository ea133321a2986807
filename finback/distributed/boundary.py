"""The communication between a layer's blocks.

A block (the embedding, attention or an MLP) returns this rank's partial sum. The boundary that
follows adds up the ranks' sums, adds the total to the residual in place, and normalises that for
the next block. NCCL and then the norm do that, or for small steps the group's fused kernel.
"""

from typing import Any, Protocol, TypeVar

from torch import Tensor

from finback.distributed.groups import Groups

Normed = TypeVar("Normed", covariant=True)
Residual = Any  # whatever the norm adds to. The fused kernel takes only a tensor, or None


class Norm(Protocol[Normed]):
    """An `RMSNorm`, or what takes its place. `act_quant_group` is the next block's."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Residual, act_quant_group: int) -> Normed: ...


class Boundary:
    """For tensor parallelism, where every rank has every token."""

    def __init__(self, groups: Groups) -> None:
        self._attn_tp = groups.attn_tp
        self._dp = groups.dp

    def reduce_norm(
        self, x: Tensor, residual: Residual, norm: Norm[Normed], act_quant_group: int = 0
    ) -> Normed:
        fused = self._attn_tp.fused
        if fused and len(x) <= fused.max_tokens:
            return fused(x, norm.weight, norm.eps, residual, act_quant_group)
        return norm(self._attn_tp.all_reduce(x), residual, act_quant_group)

    def enter_mlp(
        self, x: Tensor, residual: Residual, norm: Norm[Normed], act_quant_group: int
    ) -> Normed | Tensor:
        """`reduce_norm`, giving all the tokens that this rank's MLP serves."""
        return self.reduce_norm(x, residual, norm, act_quant_group)

    def leave_mlp(self, x: Tensor) -> Tensor:
        """From the MLP's output, the partial sum for this attention group's tokens."""
        return x

    def for_mlp(self, values: Tensor) -> Tensor:
        """From a value for each of the batch's tokens, one for each that `enter_mlp` gives."""
        return values


class DPAttentionBoundary(Boundary):
    """For DP attention: each attention group has its own tokens, and every MLP serves them all."""

    def enter_mlp(
        self, x: Tensor, residual: Residual, norm: Norm[Normed], act_quant_group: int
    ) -> Normed | Tensor:
        normed = self.reduce_norm(x, residual, norm)  # the MLP quantises after the gather
        assert isinstance(normed, Tensor)
        return self._dp.all_gather(normed)

    def leave_mlp(self, x: Tensor) -> Tensor:
        return self._dp.reduce_scatter(x)

    def for_mlp(self, values: Tensor) -> Tensor:
        return self._dp.all_gather(values)


def boundary_for(groups: Groups) -> Boundary:
    return DPAttentionBoundary(groups) if groups.dp.size > 1 else Boundary(groups)
