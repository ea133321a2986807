"""gpt-oss's MoE block, loaded from its published layouts, answers as transformers' does."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

from finback.config import MoEConfig, ParallelConfig, Routing, StartupError, read_config
from finback.config.mlp import ClampedSwiGLU
from finback.config.quantization import Quantization
from finback.distributed.groups import Groups
from finback.layers.mlp import MLPTokens
from finback.layers.moe import MoE
from finback.weights.loader import check_source, load
from finback.weights.source import open_checkpoint
from finback.weights.store import WeightStore
from tests import packers
from tests.checkpoints import CONFIGS

NAME = "model.layers.0.mlp"
HIDDEN = 160  # like the real 2,880, neither is a whole number of runs
CHANNELS = 192
MOE = MoEConfig(
    Routing(num_experts=8, top_k=4, num_shared_experts=0, has_logit_bias=True, renormalize=True),
    CHANNELS,
    router_name="router",
    activation=ClampedSwiGLU(limit=7.0, alpha=1.702),
    has_expert_biases=True,
    is_stacked=True,
)
MXFP4 = Quantization("mxfp4", 32, ("model.layers.*.self_attn", "model.layers.*.mlp.router"))
STACKS = ("experts.gate_up_proj", "experts.down_proj")


@pytest.fixture
def oracle():
    torch.manual_seed(0)
    config = GptOssConfig(hidden_size=HIDDEN, intermediate_size=CHANNELS, num_local_experts=8)
    config._experts_implementation = "eager"
    mlp = GptOssMLP(config).requires_grad_(False)
    for tensor in mlp.parameters():
        tensor.normal_(0, 0.1)
    mlp.router.bias.normal_()
    mlp.experts.gate_up_proj.mul_(4)  # so that many values meet the limit
    return mlp


def in_mxfp4(oracle):
    """The tensors to store. The oracle takes the values that transformers reads from them."""
    tensors = oracle.state_dict()
    for name in STACKS:
        tensors |= packers.mxfp4_stack(name, tensors.pop(name))
    return tensors


def sum_over_ranks(x, tensors, folder, parallel, quantization=None, moe=MOE):
    stored = {f"{NAME}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    config = read_config(CONFIGS / "Llama-3.2-1B")  # it only says which tensors may be left over
    total = 0
    with ExitStack() as files:
        source = open_checkpoint(folder, files)
        for rank in range(parallel.tp_size):
            weights = WeightStore(torch.device("cpu"), torch.float32, quantization, source)
            layer = MoE(
                weights, Groups.unconnected(parallel, rank), NAME, HIDDEN, moe, vocab_size=1
            )
            check_source(source, weights.tasks, config, expert_parallel=parallel.ep_size > 1)
            list(load(source, weights.tasks))
            total += layer(x, MLPTokens(torch.arange(len(x)), ids=None)).sum(1)
    return total


def assert_answers(oracle, *arguments, **options):
    x = torch.randn(40, HIDDEN)
    found = sum_over_ranks(x, *arguments, **options)
    torch.testing.assert_close(found, oracle(x[None])[0][0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("quantization", [None, MXFP4], ids=["plain", "mxfp4"])
@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (4, 2)], ids=str)
def test_ranks_add_up_to_transformers_block(oracle, tmp_path, quantization, sizes):
    tensors = in_mxfp4(oracle) if quantization else oracle.state_dict()
    assert_answers(oracle, tensors, tmp_path, ParallelConfig(*sizes), quantization)


def test_quantising_while_loading(oracle, tmp_path):
    tensors = {name: tensor.clone() for name, tensor in oracle.state_dict().items()}
    rounded = partial(packers.fp8_rows, stretch=lambda scale: scale)
    for name in STACKS:
        for expert in oracle.get_parameter(name):
            expert.copy_(rounded(expert.T)[1].T)
    assert_answers(oracle, tensors, tmp_path, ParallelConfig(), Quantization("fp8_on_load"))


def test_the_inputs_reach_the_limit(oracle, tmp_path):
    unclamped = replace(MOE, activation=ClampedSwiGLU(limit=1e9, alpha=1.702))
    with pytest.raises(AssertionError, match="not close"):
        assert_answers(oracle, oracle.state_dict(), tmp_path, ParallelConfig(), moe=unclamped)


def test_a_wrong_stack_is_named_as_it_is_stored(oracle, tmp_path):
    tensors = oracle.state_dict()
    tensors[STACKS[0]] = tensors[STACKS[0]].mT
    with pytest.raises(StartupError, match=r"gate_up_proj has shape .* implies \(8, 160, 384\)"):
        assert_answers(oracle, tensors, tmp_path, ParallelConfig())


@pytest.mark.parametrize("quantization", [None, MXFP4], ids=["plain", "mxfp4"])
def test_the_real_sizes_ask_for_the_published_shapes(quantization):
    moe = replace(MOE, routing=replace(MOE.routing, num_experts=128), intermediate_size=2880)
    weights = WeightStore(torch.device("meta"), torch.bfloat16, quantization)
    MoE(weights, Groups.unconnected(ParallelConfig(4, 2), rank=3), NAME, 2880, moe, vocab_size=1)
    stored = (each for task in weights.tasks for each in task.format.stored(task.shard))
    plain = {"experts.gate_up_proj": (128, 2880, 5760), "experts.down_proj": (128, 2880, 2880)}
    packed = {
        "experts.gate_up_proj_blocks": (128, 5760, 90, 16),
        "experts.gate_up_proj_scales": (128, 5760, 90),
        "experts.down_proj_blocks": (128, 2880, 90, 16),
        "experts.down_proj_scales": (128, 2880, 90),
    }
    assert {each.name.removeprefix(f"{NAME}."): each.shapes[0] for each in stored} == {
        "router.weight": (128, 2880),
        "router.bias": (128,),
        "experts.gate_up_proj_bias": (128, 5760),
        "experts.down_proj_bias": (128, 2880),
    } | (packed if quantization else plain)
