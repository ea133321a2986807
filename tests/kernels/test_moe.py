from unittest import mock

import pytest
import torch

from finback.config import Routing
from finback.kernels.moe import experts, grouped_gemm, routing, tiling
from finback.kernels.quant.weight import Weight
from tests.kernels.inputs import DEVICE, GPU, assert_close, exact, ints, randn

ROUTERS = {
    "V2-Lite": Routing(64, 6, 2),
    "V2": Routing(160, 6, 2, num_groups=8, topk_groups=3, scaling_factor=16.0),
    "V3": Routing(
        256,
        8,
        1,
        num_groups=8,
        topk_groups=4,
        scoring="sigmoid",
        has_bias=True,
        group_score="top2_sum",
        renormalize=True,
        scaling_factor=2.5,
    ),
    "gpt-oss": Routing(128, 4, 0, has_logit_bias=True, renormalize=True),
    "v4-pro": Routing(384, 6, 0, scoring="sqrtsoftplus", has_bias=True, renormalize=True),
}


def in_float32(x, banks, *rest):
    return x.float(), tuple(exact(*banks)), *rest


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
@pytest.mark.parametrize("share", [1, 4])
def test_routing(router, share):
    tokens = 1000 if GPU else 12
    logits = randn(tokens, router.num_experts, dtype=torch.float32)
    # Near -1, so that a dropped group would win if it were masked with 0.
    bias = (
        randn(router.num_experts, scale=0.1, dtype=torch.float32) - 1 if router.has_bias else None
    )
    held = range(router.num_experts)[-router.num_experts // share :]
    logit_bias = randn(router.num_experts) if router.has_logit_bias else None
    arguments = (logits, bias, ints([0] * (tokens - 2) + [-1] * 2), router, held, logit_bias)
    ids, weights = routing.route_triton(*arguments)
    wanted_ids, wanted_weights = routing.route_reference(*arguments)
    assert torch.equal(ids, wanted_ids)
    assert (ids[-2:] == -1).all()
    torch.testing.assert_close(weights, wanted_weights)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_routing_picks_distinct_real_experts_from_any_logits(router, value):
    logits = torch.full((1, router.num_experts), value, device=DEVICE)
    ids, _ = routing.route_triton(logits, None, ints([1]), router, range(router.num_experts))
    chosen = set(ids[0, : router.top_k].tolist())
    assert len(chosen) == router.top_k and chosen <= set(range(router.num_experts))


@pytest.mark.parametrize(
    ("tokens", "ep_size"),
    [
        (1, 1),
        (1, 3),
        (2, 4),
        (5, 1),
        (8, 1),
        (9, 1),
        (40, 1),
        (100, 4),
        (300, 1),
        (4000 if GPU else 400, 1),
    ]
    + [(1000, 1), (2000, 1)] * GPU,
)
def test_experts(tokens, ep_size):
    count, width, inner = (66, 2048, 1408) if GPU else (7, 192, 80)
    x, gate_up = randn(tokens, width), randn(count, 2 * inner, width, scale=width**-0.5)
    down = randn(count, width, inner, scale=inner**-0.5)
    favour = torch.linspace(0.5, 0, count, device=DEVICE)
    weights, ids = (torch.rand(tokens, count, device=DEVICE) + favour).topk(8 if GPU else 3)
    real = max(tokens - 1, 1)
    ids[real:] = -1
    banks = tuple(Weight.plain(bank.flatten(0, 1)) for bank in (gate_up, down))
    arguments = (x, banks, ids.int(), weights, ep_size)
    with mock.patch.object(experts, "grouped_gemm", wraps=experts.grouped_gemm) as tiled:
        found = experts.experts_triton(*arguments)
    wanted = experts.experts_reference(*in_float32(*arguments))
    assert_close(found[:real], wanted[:real])
    if tiled.called and (by_expert := tiled.call_args.args[5]):
        assert torch.equal(by_expert.written, by_expert.counts * inner)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "count"), [(9, 4), (300, 4), (40, 64), (1000, 64)])
def test_the_down_projection_reads_no_row_before_it_is_written(tokens, count):
    """The gated one is long and slow. Inputs alternate, so that a stale row is a wrong one."""
    banks = randn(count * 512, 16384, scale=0.01), randn(count * 16384, 256)
    weights, ids = torch.rand(tokens, count, device=DEVICE).topk(2)
    rest = (tuple(map(Weight.plain, banks)), ids.int(), weights)
    inputs = randn(2, tokens, 16384)
    in_turn = tiling.ExpertsChoice("grouped", "grouped", sorts=True)
    with mock.patch.object(experts, "choose_experts", return_value=in_turn):
        wanted = [experts.experts_triton(x, *rest) for x in inputs]
    torch.cuda._sleep(10**8)  # so that the launches queue up, and overlap as in a graph
    wrong = [(experts.experts_triton(inputs[i], *rest) != wanted[i]).any() for i in [0, 1] * 50]
    assert not any(wrong)


@pytest.mark.parametrize("held", [[], [4], [0, 2, 3, 7]])
def test_a_token_whose_experts_are_mostly_elsewhere(held):
    ids = torch.full((1, 8), -1, dtype=torch.int32, device=DEVICE)
    ids[0, held] = ints([3, 0, 2, 1][: len(held)])
    banks = Weight.plain(randn(256, 48, scale=0.1)), Weight.plain(randn(192, 32, scale=0.1))
    assert tiling.choose_experts(1, 1, 4, banks).gated == "gemv"
    arguments = (randn(1, 48), banks, ids, torch.rand(1, 8, device=DEVICE), 8)
    found = experts.experts_triton(*arguments)
    assert_close(found[ids >= 0], experts.experts_reference(*in_float32(*arguments))[ids >= 0])


@pytest.mark.parametrize("changes", [{"repeat": 3}, {"m": 64, "tail": 16}])
def test_experts_with_the_tiles_of_larger_models(changes, monkeypatch):
    def tile(*arguments):
        return tiling.choose_expert_tile(*arguments)._replace(n=64, stages=2, **changes)

    monkeypatch.setattr(grouped_gemm, "choose_expert_tile", tile)
    x, (weights, ids) = randn(100, 192), torch.rand(100, 3, device=DEVICE).topk(2)
    banks = Weight.plain(randn(576, 192, scale=0.1)), Weight.plain(randn(576, 96, scale=0.1))
    arguments = (x, banks, ids.int(), weights)
    assert_close(
        experts.experts_triton(*arguments), experts.experts_reference(*in_float32(*arguments))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "inner"), [(5120, 192), (336, 80), (336, 48), (512, 304)])
def test_busy_experts_of_uneven_sizes(width, inner, dtype):
    """One expert has no pair and one has a few. A quarter of the pairs are another rank's."""
    x, favour = randn(2001, width, dtype=dtype), torch.tensor([0, -9, 0, -0.8, 0, 0], device=DEVICE)
    weights, ids = (torch.rand(2001, 6, device=DEVICE) + favour).topk(3)
    ids = ids.where(ids < 5, -1).int()
    gate_up = Weight.plain(randn(10 * inner, width, scale=width**-0.5, dtype=dtype))
    down = Weight.plain(randn(5 * width, inner, scale=inner**-0.5, dtype=dtype))
    arguments = (x, (gate_up, down), ids, weights, 2)
    assert tiling.choose_experts(2001, 3001, 5, (gate_up, down)).gated == "grouped_hopper"
    found = experts.experts_triton(*arguments)
    wanted = experts.experts_reference(*in_float32(*arguments))
    assert_close(found[ids >= 0], wanted[ids >= 0])
