"""Write `answers.json` with NVIDIA's implementation of DeepSeek-V4.1, as transformers has none.

    pip install --no-deps --target ORACLE nemo-automodel==0.7.0
    PYTHONPATH=ORACLE python -m tests.models.v41.record_answers

It reads the small checkpoint in its published formats, and computes in float32.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.deepseek_v41 import attention
from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM
from transformers import PreTrainedTokenizerFast

from tests.checkpoints import read_tensors
from tests.models.v41.checkpoint import (
    ANSWERS,
    DRAFTY_PROMPTS,
    NOT_FOR_TEXT,
    PROMPTS,
    SHORT_PROMPTS,
    write_checkpoint,
)

SCORED = "past a wide page"


def load(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    config = DeepseekV41Config(
        text | {"dtype": "float32"}, vision_config={"num_hidden_layers": 0}, dtype="float32"
    )
    backend = BackendConfig(
        attn="eager", linear="torch", rms_norm="torch_fp32", experts="torch", dispatcher="torch"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = DeepseekV41ForCausalLM(config, backend=backend, tokenizer=tokenizer)
    tensors = {name: t for name, t in read_tensors(folder).items() if name not in NOT_FOR_TEXT}
    missing, unexpected = model.load_state_dict(model.state_dict_adapter.from_hf(tensors), False)
    assert not unexpected and all(name.endswith("bias_vl") for name in missing), missing
    return model.eval()


def logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def round_before_wo_a(model):
    """DeepSeek's own code does. The oracle leaves that out, but has the rounding to do it with."""

    def rounded(_, inputs):
        return attention.quantize_cache(*inputs, format="fp8", block_size=32)

    for name, module in model.named_modules():
        if name.endswith(".wo_a"):
            module.register_forward_pre_hook(rounded)


def digits(values):
    return values.double().round(decimals=5).tolist()


def scores(model, prompt):
    return digits(logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]])


def greedy_answer(model, prompt, length):
    tokens = []
    top = []
    for _ in range(length):
        best = logprobs(model, prompt + tokens)[-1].topk(5)
        tokens.append(int(best.indices[0]))
        top.append(digits(best.values))
    return {"tokens": tokens, "top": top}


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        model = load(write_checkpoint(Path(folder), quantised=True))
    with tempfile.TemporaryDirectory() as folder:
        drafty = load(write_checkpoint(Path(folder), quantised=True, drafty=True))
    scored, _ = PROMPTS[SCORED]
    record = {
        "classes": model.model.engram_hash.token_map.tolist(),
        "rounded scores": scores(model, scored[:200]),
    }
    with mock.patch.object(attention, "quantize_cache", lambda values, **_: values):
        record["scores"] = scores(model, scored)
        record |= {name: greedy_answer(model, *each) for name, each in PROMPTS.items()}
        record |= {name: greedy_answer(drafty, *each) for name, each in DRAFTY_PROMPTS.items()}
    round_before_wo_a(model)
    record["with wo_a's input rounded"] = [scores(model, each) for each in SHORT_PROMPTS]
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
