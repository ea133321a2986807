"""One attention layer against transformers', with gpt-oss's sinks, biases and windows."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, GptOssRotaryEmbedding

from finback.arrays import cdiv
from finback.config import PAGE, read_json
from finback.config.attention import GQAConfig
from finback.config.rope import read_rope
from finback.distributed.groups import Group
from finback.engine.step import ForwardStep
from finback.kernels.attention.tiling import choose_tiling
from finback.layers.gqa import GQA
from finback.layers.rotary import rotary_angles
from finback.weights.loader import load
from finback.weights.store import WeightStore
from tests.checkpoints import CONFIGS
from tests.kernels.inputs import DEVICE, batch_of

FOLDER = CONFIGS / "gpt-oss-120b"
HIDDEN = 96
CHUNKS = [150, 200, 7, 1, 1]
LENGTH = sum(CHUNKS)


def run_in_chunks(layer, x):
    shape = (cdiv(LENGTH, PAGE), layer.heads.kv, PAGE, layer.heads.width)
    cache = {name: x.new_zeros(shape) for name in ("keys", "values")}
    outputs = []
    for end, count in zip(np.cumsum(CHUNKS), CHUNKS, strict=True):
        pages = np.arange(cdiv(end, PAGE))
        step = ForwardStep(np.array([end - count]), np.array([count]), pages, np.zeros(count, int))
        batch = batch_of(step, choose_tiling(layer.heads), padding=0)
        outputs.append(layer(x[end - count : end], batch, cache))
    return torch.cat(outputs)


def partial_sum(theirs, group, x):
    published = theirs.config
    config = GQAConfig(
        published.num_attention_heads, published.num_key_value_heads, published.head_dim,
        qkv_bias=True, o_bias=True, window=theirs.sliding_window, has_sinks=True,
    )  # fmt: skip
    rope = read_rope(read_json(FOLDER / "config.json"), {}, {})
    angles = rotary_angles(rope, config.head_dim, LENGTH, x.device)
    weights = WeightStore(x.device, torch.float32, group=group)
    layer = GQA(weights, "attention", HIDDEN, config, angles, published.rms_norm_eps)
    tensors = theirs.state_dict(prefix="attention.")
    assert {task.shard.name for task in weights.tasks} == set(tensors)
    source = {name: SimpleNamespace(read=tensor.__getitem__) for name, tensor in tensors.items()}
    list(load(source, weights.tasks))
    return run_in_chunks(layer, x)


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize(("index", "window"), [(0, 128), (1, None)])
@torch.no_grad()
def test_gpt_oss_attention(index, window, tp_size):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(FOLDER, hidden_size=HIDDEN, attn_implementation="eager")
    theirs = GptOssAttention(config, index)
    assert theirs.sliding_window == window
    theirs.sinks.normal_(3, 2)
    theirs.o_proj.bias.normal_()
    x = 2 * torch.randn(1, LENGTH, HIDDEN)
    positions = torch.arange(LENGTH)
    distances = positions[:, None] - positions
    mask = torch.where((distances >= 0) & (distances < (window or LENGTH)), 0, -torch.inf)
    wanted, _ = theirs(x, GptOssRotaryEmbedding(config)(x, positions[None]), mask)
    ranks = (Group(rank, tp_size) for rank in range(tp_size))
    found = sum(partial_sum(theirs, group, x[0].to(DEVICE)) for group in ranks)
    torch.testing.assert_close(found.cpu(), wanted[0], atol=1e-4, rtol=0)
