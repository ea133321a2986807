"""Configs and checkpoints: what loads, and how the rest is refused."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from finback.config import StartupError, read_config
from finback.config.tensor_names import TensorNames
from finback.distributed.groups import Group
from finback.engine.messages import Sampling, Submit
from finback.layers.linear import Linear
from finback.models.decoder import Decoder
from finback.weights.loader import check_source, load
from finback.weights.store import WeightStore
from tests.checkpoints import CONFIGS, read_tensors, write_copy
from tests.offline import answer, pipeline_of, run, start_runner
from tests.servers import LAUNCH

EMBEDDING = TensorNames().embedding
HEAD = TensorNames().head
NORM = "model.norm.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A checkpoint to spoil, in one file."""
    return write_copy(checkpoint("v2-lite"), tmp_path, read_tensors(checkpoint("v2-lite")))


def source_of(tensors):
    return {
        name: SimpleNamespace(shape=tuple(tensor.shape), dtype="F32", read=tensor.__getitem__)
        for name, tensor in tensors.items()
    }


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "parameters"), [("DeepSeek-V2-Lite", 15_706_484_224), ("DeepSeek-V2", 235_741_434_880)]
)
def test_real_configs_build_the_published_parameter_counts(name, parameters):
    weights = WeightStore(torch.device("meta"), torch.bfloat16)
    Decoder(read_config(CONFIGS / name), weights)
    assert weights.nbytes == 2 * parameters


def test_the_config_spelling_of_transformers_5_gives_the_same_shape(checkpoint, tmp_path):
    for name in ("v3", "llama-3.2", "qwen2"):
        AutoConfig.from_pretrained(checkpoint(name)).save_pretrained(tmp_path)
        assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
        assert read_config(tmp_path) == read_config(checkpoint(name))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"norm_topk_prob": True}, "norm_topk_prob"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "big"}, "bad hidden_size"),
    ],
)
def test_settings_that_would_give_wrong_answers_are_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(CONFIGS / "DeepSeek-V2-Lite", changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({NORM: torch.ones(3)}, f"{NORM} has shape"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, f"{NORM} is stored as I8"),
        ({"model.layers.0.mlp.extra.weight": torch.ones(1)}, "holds model.layers.0.mlp.extra"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, cause):
    change_tensors(folder, changes)
    with pytest.raises(StartupError, match=cause):
        answer(folder)


def test_a_draft_layer_and_a_byte_order_mark_change_nothing(checkpoint, folder):
    change_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(1)})
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert answer(folder) == answer(checkpoint("v2-lite"))


def test_a_family_skips_tensors_by_prefix():
    config = read_config(CONFIGS / "DeepSeek-V2-Lite")
    config = replace(config, tensor_names=TensorNames(unused_prefixes=("vision_tower.",)))
    check_source({"vision_tower.patch.weight": None}, [], config, expert_parallel=False)
    with pytest.raises(StartupError, match=r"holds audio\.vision_tower"):
        check_source({"audio.vision_tower.weight": None}, [], config, expert_parallel=False)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_an_optional_scalar_loads_under_any_of_its_names(shape):
    source = source_of({"k_proj.k_scale": torch.full(shape, 0.75, dtype=torch.bfloat16)})
    weights = WeightStore(torch.device("cpu"), torch.bfloat16, source=source)
    assert weights.optional_scalar("v_scale", "v_proj.v_scale") is None
    without = weights.take_gemms()
    scale = weights.optional_scalar("k_scale", "k_proj.k_scale")
    assert weights.take_gemms() != without
    check_source(source, weights.tasks, read_config(CONFIGS / "DeepSeek-V2"), expert_parallel=False)
    list(load(source, weights.tasks))
    assert scale.dtype == torch.float32 and scale.tolist() == [0.75]


def test_ranks_that_split_a_layers_inputs_add_its_bias_once():
    tensors = {"o.weight": torch.randn(7, 12), "o.bias": torch.randn(7)}
    x = torch.randn(2, 12)
    total = 0
    for rank, share in enumerate(x.chunk(3, dim=1)):
        weights = WeightStore(torch.device("cpu"), torch.float32, group=Group(rank, 3))
        layer = Linear(weights, weights.row_parallel("o", 7, 12), bias=True)
        list(load(source_of(tensors), weights.tasks))
        total += layer(share)
    torch.testing.assert_close(total, x @ tensors["o.weight"].T + tensors["o.bias"])


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_weight_is_held_once_under_either_name_or_both(checkpoint, tmp_path, names):
    tensors = read_tensors(checkpoint("llama-3.2"))
    table = tensors.pop(EMBEDDING)
    write_copy(checkpoint("llama-3.2"), tmp_path, tensors | dict.fromkeys(names, table))
    vocabulary = start_runner(tmp_path, device="cpu", max_total_tokens=256).model.vocabulary
    assert vocabulary.head is vocabulary.embedding
    assert torch.equal(vocabulary.head, table)


def test_dummy_weights_need_no_files(folder):
    (folder / "model.safetensors").unlink()
    assert len(set(answer(folder, load_format="dummy"))) > 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json-model-override-args", '{"model_type": "gpt2"}'], "not a supported architecture"),
        (
            ["--tp", "3"],
            "--tp 3 does not divide the 4 attention heads. These divide it: --tp 1; --tp 2",
        ),
        (["--tp", "2", "--device", "cpu"], "model.safetensors is missing or damaged"),
    ],
)
def test_a_failed_start_is_one_message_and_a_failing_status(folder, flags, cause):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    command = [*LAUNCH, "--model-path", folder, "--log-level", "warning", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("finback: ") and cause in line


def test_flashinfer_without_the_package_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(StartupError, match=r"install finback\[flashinfer\]"):
        answer(folder, attention_backend="flashinfer")


def test_weights_load_in_place_from_any_source(checkpoint, tmp_path):
    folder = checkpoint("v2-lite")

    def tokens(runner):
        return run(pipeline_of(runner), {0: [Submit(0, [3, 4], Sampling(5))]})[0].tokens

    tensors = {name: tensor.flip(0) for name, tensor in read_tensors(folder).items()}
    runner = start_runner(folder, dtype="float32", max_total_tokens=256)
    before = tokens(runner)
    list(load(source_of(tensors), runner.model.load_tasks))
    assert tokens(runner) == answer(write_copy(folder, tmp_path, tensors)) != before
