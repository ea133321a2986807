"""A trainer's tensors, one by one, fill a rank's weights with the bits that a checkpoint would."""

import random
from contextlib import ExitStack

import pytest
import torch

from finback.config import ParallelConfig, read_config
from finback.distributed.groups import Groups
from finback.models.decoder import Decoder
from finback.weights.arrivals import Arrivals
from finback.weights.loader import load
from finback.weights.source import open_checkpoint
from finback.weights.store import WeightStore
from tests.checkpoints import read_tensors, write_quantised
from tests.packers import FORMATS


@pytest.mark.parametrize(
    ("model", "stored", "ep_size"),
    [
        ("wide-v3", "blocks", 1),
        ("wide-v3", "nvfp4", 2),
        ("wide-qwen2", "awq", 1),
        ("gpt-oss", None, 2),
    ],
)
def test_any_order_gives_the_checkpoints_bits(checkpoint, tmp_path, model, stored, ep_size):
    folder = checkpoint(model)
    if stored:
        folder, _ = write_quantised(folder, tmp_path, *FORMATS[stored])
    config = read_config(folder, {"num_nextn_predict_layers": 0})
    with ExitStack() as files:
        source = open_checkpoint(folder, files)
        weights = WeightStore(torch.device("cpu"), torch.float32, config.quantization, source)
        Decoder(config, weights, Groups.unconnected(ParallelConfig(2, ep_size), rank=1))
        list(load(source, weights.tasks))
        memory = [tensor.view(torch.uint8) for tensor in weights._tensors]
        wanted = [tensor.clone() for tensor in memory]
        for tensor in memory:
            tensor.zero_()

        arrivals = Arrivals(weights.tasks, config, expert_parallel=ep_size > 1)
        tensors = read_tensors(folder)
        last = "model.norm.weight"
        others = sorted(tensors.keys() - {last})
        random.Random(0).shuffle(others)
        for name in others:
            arrivals.check(name, source[name].shape, source[name].dtype)
            arrivals.add(name, tensors[name])
    assert arrivals.lacking() == last
    arrivals.add(last, tensors[last])
    assert arrivals.lacking() is None
    assert all(map(torch.equal, memory, wanted))
