"""The same requests, run in each of the ways that must not change their logprobs."""

from functools import partial

from finback.arrays import cdiv
from finback.config import PAGE
from finback.engine.messages import Sampling, Submit
from tests.offline import pipeline_of, run

TOP = 3
pipeline = partial(pipeline_of, reuse=False, host_pages=0)


def submits_of(prompts, new_tokens):
    """Each answer is a random string of two tokens, so n-gram drafts are right about half the time.

    The logprobs are the model's own, from before the bias.
    """
    bias = {5: 100.0, 6: 100.0}
    return [
        Submit(i, prompt, Sampling(new_tokens, seed=i, temperature=5.0, logit_bias=bias), TOP)
        for i, prompt in enumerate(prompts)
    ]


def answers(results):
    """Python's floats hold each float32 exactly, so equal answers have equal bits."""
    return {i: (each.tokens, each.logprobs) for i, each in results.items()}


def most_pages(runner, submits):
    length = max(len(each.prompt) + each.sampling.max_tokens for each in submits)
    return cdiv(length + runner.limits.spare_slots, PAGE)


def alone(runner, submits):
    return answers(run(pipeline(runner, running=1), {0: submits}))


def together(runner, submits):
    """Those with a common prefix share its pages, and attend to it as a group."""
    results = run(pipeline(runner, reuse=True), {0: submits})
    assert any(each.cached for each in results.values())
    return answers(results)


def in_small_chunks(runner, submits):
    """They arrive one by one, the last first, so prompts meet ever more decodes."""
    arrivals = {step: [submit] for step, submit in enumerate(reversed(submits))}
    return answers(run(pipeline(runner, chunk_tokens=100, running=50), arrivals))


def retracted(runner, submits):
    """The pool has barely room for the longest, and admission reserves none."""
    loop = pipeline(runner, pages=most_pages(runner, submits) + 1, reuse=True)
    results = run(loop, {0: submits})
    assert loop.scheduler.report().load.retractions
    return answers(results)


def restored(runner, submits):
    """The second time, most of the prompts' pages are only on the host."""
    pages = most_pages(runner, submits)
    runner.allocate_host_cache(runner.cache.num_pages)
    loop = pipeline(runner, pages=pages, reuse=True, host_pages=runner.cache.num_pages)
    run(loop, {0: [Submit(each.id, each.prompt, Sampling(1)) for each in submits]})
    results = run(loop, {0: submits})
    assert loop.scheduler.report().load.restored_tokens
    return answers(results)


def with_drafts(runner, submits):
    """For a runner that drafts."""
    results = run(pipeline(runner), {0: submits})
    steps = sum(len(each.lengths) for each in results.values())
    assert steps < sum(len(each.tokens) for each in results.values()), "no draft was accepted"
    return answers(results)
