"""The kinds of MLP: dense, and a mixture of experts. Both are gated, by default with SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from finback.config.partition import Partition

ProjectionNames = tuple[str, str, str]
GATE_UP_DOWN: ProjectionNames = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class DenseConfig:
    intermediate_size: int

    def partitions(self, tp_size: int, ep_size: int) -> Iterator[Partition]:
        yield Partition("MLP channels", self.intermediate_size, tp_size, "down_proj")


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose a token's experts, and weigh them."""

    num_experts: int  # the routed ones
    top_k: int
    num_shared_experts: int  # which every token uses, with a weight of 1
    # Experts lie in equal groups, and a token's experts come from its `topk_groups` best.
    num_groups: int = 1
    topk_groups: int = 1
    has_logit_bias: bool = False  # the router's own, as in any linear layer
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    has_bias: bool = False  # it is added to the scores to choose experts, but not to weigh them
    group_score: Literal["max", "top2_sum"] = "max"  # of the scores of a group's experts
    renormalize: bool = False  # the chosen experts' weights, to a sum of 1
    scaling_factor: float = 1.0  # of those weights
    by_token: bool = False  # a table names each token id's experts, and the scores only weigh them

    @property
    def active_fraction(self) -> float:
        """Of the routed experts, that one token uses."""
        return self.top_k / self.num_experts


@dataclass(frozen=True)
class ClampedSwiGLU:
    """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset), g = min(gate, limit)."""

    limit: float
    alpha: float
    up_offset: int = 1


@dataclass(frozen=True)
class MoEConfig:
    routing: Routing
    intermediate_size: int  # of one expert
    router_name: str = "gate"
    bias_name: str = "e_score_correction_bias"  # within the router
    projection_names: ProjectionNames = GATE_UP_DOWN
    activation: ClampedSwiGLU | None = None  # in place of SwiGLU
    has_expert_biases: bool = False  # on all three projections
    # The shared MLP never joins the routed experts, so ranks may hold unequal shares of it.
    shared_is_apart: bool = False
    is_stacked: bool = False  # one stored tensor holds all experts: see `weights.shards.Stack`

    def __post_init__(self) -> None:
        is_plain = not (self.has_expert_biases or self.is_stacked)
        assert is_plain or not self.routing.num_shared_experts, "shared experts are plain MLPs"

    @property
    def shared_intermediate_size(self) -> int:
        """Checkpoints store all shared experts as one MLP."""
        return self.routing.num_shared_experts * self.intermediate_size

    def partitions(self, tp_size: int, ep_size: int) -> Iterator[Partition]:
        *_, down = self.projection_names
        yield Partition("experts", self.routing.num_experts, ep_size)
        yield Partition(
            "expert channels",
            self.intermediate_size,
            tp_size // ep_size,
            f"experts.0.{down}",
            # Shared experts join the routed ones, and would have to be cut alike.
            may_be_unequal=not self.routing.num_shared_experts,
        )
        yield Partition(
            "shared channels",
            self.shared_intermediate_size,
            tp_size,
            f"shared_experts.{down}",
            may_be_unequal=self.shared_is_apart,
        )


MLPConfig = DenseConfig | MoEConfig
