"""Comparing a server's tokens and logprobs with transformers', in float32."""

import torch

from tests.checkpoints import VOCAB, oracle_logprobs, random_prompt
from tests.servers import EXACT, serve


def check_prompts(server, folder, prompts, new, logprob_start_len):
    """Returns the replies. Prompts have logprobs if `logprob_start_len` is 0, and none with -1."""
    replies = server.call(
        "/generate",
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": new, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=logprob_start_len,
        top_logprobs_num=5,
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = oracle_logprobs(folder, prompt + reply["output_ids"])[:-1]
        meta = reply["meta_info"]
        assert reply["output_ids"] == wanted[-new:].argmax(-1).tolist()
        top = meta["output_top_logprobs"]
        if logprob_start_len == 0:
            top = meta["input_top_logprobs"][1:] + top
        else:
            wanted = wanted[-new:]
        values, ids = (torch.tensor([[entry[i] for entry in row] for row in top]) for i in (0, 1))
        torch.testing.assert_close(values, wanted.gather(1, ids), atol=5e-4, rtol=0)
        torch.testing.assert_close(values, wanted.topk(5).values, atol=5e-4, rtol=0)
    return replies


def check_answers(server, folder, lengths=(1, 9, 64, 250), vocab=VOCAB, new=12):
    prompts = [random_prompt(length, vocab=vocab) for length in lengths]
    check_prompts(server, folder, prompts, new, logprob_start_len=0)


def check_prefix_hit(server, folder, vocab=VOCAB):
    """A second turn reads the pages that the first left."""
    prompt = random_prompt(200, vocab=vocab)
    (first,) = check_prompts(server, folder, [prompt], new=4, logprob_start_len=-1)
    prompt += first["output_ids"] + random_prompt(40, vocab=vocab)
    (second,) = check_prompts(server, folder, [prompt], new=4, logprob_start_len=-1)
    assert second["meta_info"]["cached_tokens"] == 192


def check_against_transformers(folder, *flags, plain=None, vocab=VOCAB):
    """`plain` is the checkpoint for transformers, if it cannot take the server's."""
    with serve("--model-path", folder, *EXACT, "--chunked-prefill-size", 100, *flags) as server:
        check_answers(server, plain or folder, vocab=vocab)
        check_prefix_hit(server, plain or folder, vocab=vocab)
