"""Comparing a server's tokens and logprobs with transformers', in float32."""

import torch

from tests.checkpoints import VOCAB, oracle_logprobs, random_prompt
from tests.servers import EXACT, serve


def check_answers(server, folder, lengths=(1, 9, 64, 250), vocab=VOCAB, new=12):
    prompts = [random_prompt(length, vocab=vocab) for length in lengths]
    replies = server.call(
        "/generate",
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": new, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=5,
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = oracle_logprobs(folder, prompt + reply["output_ids"])[:-1]
        meta = reply["meta_info"]
        assert reply["output_ids"] == wanted[-new:].argmax(-1).tolist()
        top = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        values, ids = (torch.tensor([[entry[i] for entry in row] for row in top]) for i in (0, 1))
        torch.testing.assert_close(values, wanted.gather(1, ids), atol=5e-4, rtol=0)
        torch.testing.assert_close(values, wanted.topk(5).values, atol=5e-4, rtol=0)


def check_against_transformers(folder, *flags, plain=None, vocab=VOCAB):
    """`plain` is the checkpoint for transformers, if it cannot take the server's."""
    with serve("--model-path", folder, *EXACT, "--chunked-prefill-size", 100, *flags) as server:
        check_answers(server, plain or folder, vocab=vocab)
