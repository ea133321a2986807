"""Checkpoints with an MTP layer, and a plain reference for it: transformers has none."""

from copy import deepcopy
from functools import partial

import torch

from finback.engine.messages import Sampling, Submit
from tests.checkpoints import oracle, random_prompt, read_tensors, write_copy
from tests.offline import pipeline_of, run, start_runner

MTP, NUM_DRAFTS = "model.layers.3", 3
NEW = 20  # enough for some drafts to be accepted


def favour_two_tokens(head):
    """So that drafts often hit."""
    head[3] = -head[2]
    head[:2], head[4:] = 0.02 * head[:2], 0.02 * head[4:]


def write_with_mtp(source, folder):
    """The last of four layers becomes the MTP layer."""
    tensors, hidden = read_tensors(source), oracle(source).config.hidden_size
    torch.manual_seed(0)
    favour_two_tokens(tensors["lm_head.weight"])
    tensors[f"{MTP}.eh_proj.weight"] = torch.randn(hidden, 2 * hidden) * hidden**-0.5
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{MTP}.{name}.weight"] = 1 + 0.2 * torch.randn(hidden)
    return write_copy(source, folder, tensors, {"num_hidden_layers": 3})


def only_the_last_layer(source):
    """Inside transformers' model, which makes the mask and the angles in its family's own form."""
    model = deepcopy(oracle(source).model)
    model.layers = model.layers[-1:]
    model.norm = torch.nn.Identity()
    return model


@torch.no_grad()
def reference_draft_logits(folder, layer, prompt):
    """The MTP layer written out, around `layer`, which is from `only_the_last_layer`."""
    model, weights = oracle(folder), read_tensors(folder)

    def norm(x, name):
        weight = weights[f"{MTP}.{name}.weight"]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, model.config.rms_norm_eps)

    hidden = model.model(torch.tensor([prompt])).last_hidden_state[0]
    tokens = [*prompt[1:], int(model.lm_head(hidden[-1]).argmax())]
    while True:
        embedded = model.model.embed_tokens(torch.tensor(tokens))
        x = (
            torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], 1)
            @ weights[f"{MTP}.eh_proj.weight"].T
        )
        outputs = layer(inputs_embeds=x[None], use_cache=False).last_hidden_state
        last = norm(outputs[0, -1:], "shared_head.norm")
        yield (logits := model.lm_head(last)[0])
        hidden, tokens = torch.cat([hidden, last]), [*tokens, int(logits.argmax())]


def check_draft_logits(source, folder):
    """`folder` is `source` with an MTP layer."""
    reference = partial(reference_draft_logits, folder, only_the_last_layer(source))
    check_drafts_against(reference, folder, hit=128)


def check_drafts_against(reference, folder, hit):
    """The logits of every draft, chunked and after a prefix hit of so many tokens."""
    runner = start_runner(
        folder, speculative_algorithm="NEXTN", dtype="float32", chunked_prefill_size=50,
        max_total_tokens=32 * hit, max_running_requests=8,
    )  # fmt: skip
    prompt, found = random_prompt(hit + 12), []
    pipeline, guess = pipeline_of(runner), runner.drafter._write_drafts
    plan_drafts = pipeline.scheduler._plan_drafts

    def recording(size):
        guess(size)
        found.append(runner.model.vocabulary.logits(runner.hidden[:1])[0].cpu())

    def all_drafts(rows, most):
        pipeline.scheduler.table.draft_hits[rows] = pipeline.scheduler.table.draft_trials[rows]
        return plan_drafts(rows, most)[0], NUM_DRAFTS

    runner.drafter._write_drafts, pipeline.scheduler._plan_drafts = recording, all_drafts
    for cached in (0, hit):
        found.clear()
        result = run(pipeline, {0: [Submit(0, prompt, Sampling(NEW))]})[0]
        assert result.cached == cached
        # Each step drafts from the tokens that it has confirmed, whatever was rejected before.
        for step, made in enumerate(result.lengths):
            wanted = reference(prompt + result.tokens[: made - 1])
            for logits in found[NUM_DRAFTS * step :][:NUM_DRAFTS]:
                torch.testing.assert_close(logits, next(wanted), atol=5e-4, rtol=0)
        assert len(found) == NUM_DRAFTS * len(result.lengths) < NUM_DRAFTS * NEW
