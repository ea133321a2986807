"""An FP8 cache uses the scales that a checkpoint has for its keys and values."""

import pytest
import torch
from transformers import DynamicCache

from finback.config import StartupError
from tests.checkpoints import oracle, oracle_logprobs, random_prompt, read_tensors, write_copy
from tests.packers import FP8
from tests.weights.test_quantized import assert_scores, scores

# For each layer. No power of two, as that would round as no scale does.
SCALES = [{"k": 0.013, "v": 0.021}, {"k": 0.7, "v": 11.0}]
NAMES = {
    "modelopt": "{0}_proj.{0}_scale",
    "compressed-tensors": "{0}_scale",
}


class ScaledCache(DynamicCache):
    def update(self, keys, values, index, *rest, **more):
        def rounded(x, scale):
            return (x / scale).clamp(-448, 448).to(FP8).float() * scale

        keys, values = rounded(keys, SCALES[index]["k"]), rounded(values, SCALES[index]["v"])
        return super().update(keys, values, index, *rest, **more)


def with_scales(source, folder, name, kinds="kv"):
    scales = {
        f"model.layers.{index}.self_attn.{name.format(kind)}": torch.tensor(layer[kind])
        for index, layer in enumerate(SCALES)
        for kind in kinds
    }
    return write_copy(source, folder, read_tensors(source) | scales)


@pytest.mark.parametrize("exporter", NAMES)
def test_only_an_fp8_cache_uses_them(checkpoint, tmp_path, exporter):
    source, prompt = checkpoint("qwen3"), random_prompt(20)
    folder = with_scales(source, tmp_path, NAMES[exporter])
    with torch.no_grad():
        logits = oracle(source)(torch.tensor([prompt]), past_key_values=ScaledCache()).logits[0]
    for chunk in (1, 100):
        found = scores(folder, prompt, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=chunk)
        assert_scores(found, logits.log_softmax(-1), prompt)
    assert (found - scores(source, prompt, kv_cache_dtype="fp8_e4m3")).abs().max() > 0.01
    assert_scores(scores(folder, prompt), oracle_logprobs(source, prompt), prompt)


def test_a_lone_scale_is_refused(checkpoint, tmp_path):
    folder = with_scales(checkpoint("qwen3"), tmp_path, NAMES["modelopt"], kinds="k")
    with pytest.raises(StartupError, match="only one of k_scale and v_scale"):
        scores(folder, random_prompt(20))
