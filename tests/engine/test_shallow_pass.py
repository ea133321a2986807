"""Which tokens skip the upper layers, on a pretend device that checks what those layers read."""

import pytest

from finback.config import PAGE
from finback.engine.messages import Sampling, Submit
from tests.engine.pretend import alone, engine, prompt_of
from tests.offline import run

# Three upper layers need a warm-up of two pages, and a hit needs one page of the window.
UPPER = {"windows": (None, 65), "upper_layers": 3}


def serve(loop, device, *submits):
    """For each request its hit, and then how many tokens skipped."""
    device.steps.clear()
    results = run(loop, {0: submits})
    for submit in submits:
        tokens, _, prompt_logprobs = alone(submit)
        assert results[submit.id].tokens == tokens
        assert [each.value for each in results[submit.id].prompt_logprobs] == prompt_logprobs
    skipped = sum(len(step.shallow.tokens) for step in device.steps if step.shallow)
    return *(results[submit.id].cached for submit in submits), skipped


def ask(prompt, number=0, new=1, **more):
    return Submit(number, prompt, Sampling(new), **more)


def test_only_a_prompts_tail_takes_the_upper_layers():
    assert serve(*engine(chunk=128, **UPPER), ask(prompt_of(0, 12 * PAGE))) == (0, 8 * PAGE)


def test_a_warm_up_one_token_shorter_would_not_be_exact():
    loop, device = engine(**UPPER)
    object.__setattr__(loop.scheduler.limits, "upper_warmup", 2 * PAGE - 1)
    prompt = prompt_of(0, 12 * PAGE)
    with pytest.raises(AssertionError, match="not exact"):
        serve(loop, device, ask(prompt, top_logprobs=0, prompt_logprobs_from=8 * PAGE + 1))


def test_prompt_logprobs_lengthen_the_tail():
    prompt = prompt_of(0, 12 * PAGE)
    for first, skipped in [(1, 0), (8 * PAGE + 1, 5 * PAGE)]:
        submit = ask(prompt, top_logprobs=0, prompt_logprobs_from=first)
        assert serve(*engine(chunk=64, **UPPER), submit) == (0, skipped)


def test_decodes_run_in_every_step_of_a_prompt_that_skips():
    loop, device = engine(chunk=129, **UPPER)
    run(loop, {0: [ask([1], new=20)], 2: [ask(prompt_of(0, 12 * PAGE), number=1)]})
    skipping = [step for step in device.steps if step.shallow]
    assert [(len(step.shallow.tokens), len(step.tokens)) for step in skipping] == [(128, 1)] * 4


def test_a_few_tokens_get_no_pass_of_their_own():
    assert serve(*engine(chunk=1000, **UPPER), ask(prompt_of(0, 7 * PAGE))) == (0, 0)


def test_a_next_turn_hits_as_far_as_without_skipping():
    running = engine(chunk=128, **UPPER)
    prompt = prompt_of(0, 12 * PAGE + 1)
    serve(*running, ask(prompt))
    assert serve(*running, ask(prompt[:-3] + prompt_of(1, 30))) == (11 * PAGE, 0)
    assert serve(*running, ask(prompt + prompt_of(1, 8 * PAGE))) == (12 * PAGE, 4 * PAGE)


def test_a_hit_on_shallow_pages_ends_before_the_tail():
    """The second short request finds the window that the first made exact."""
    running = engine(chunk=128, **UPPER)
    serve(*running, ask(prompt_of(0, 8 * PAGE, own=10 * PAGE)))
    assert serve(*running, ask(prompt_of(0, 8 * PAGE, own=9 * PAGE))) == (8 * PAGE, 5 * PAGE)
    assert serve(*running, ask(prompt_of(0, 8 * PAGE, own=3 * PAGE))) == (5 * PAGE, 0)
    assert serve(*running, ask(prompt_of(0, 8 * PAGE, own=5))) == (8 * PAGE, 0)


def test_a_hit_on_pages_that_the_second_pass_fills_does_not_go_first():
    first = ask(prompt_of(0, 3 * PAGE))
    second = ask(prompt_of(0, 3 * PAGE, own=12 * PAGE), number=1)
    other = ask(prompt_of(1, 12 * PAGE), number=2)
    assert serve(*engine(chunk=27 * PAGE, **UPPER), first, second, other) == (0, 192, 0, 8 * PAGE)


def test_a_retracted_request_skips_within_its_own_output():
    loop, device = engine(pages=26, chunk=64, prefix_caching=False, **UPPER)
    *_, skipped = serve(loop, device, *(ask(prompt_of(i, 5), i, new=700) for i in range(2)))
    assert loop.scheduler.report().load.retractions and skipped


def test_shallow_pages_come_back_from_the_host():
    running = engine(pages=26, chunk=64, host_pages=80, copy_delay=1000, **UPPER)
    for own in (9, 10):  # the second keeps the window where they part
        serve(*running, ask(prompt_of(0, 6 * PAGE, own=own * PAGE)))
    serve(*running, ask(prompt_of(1, 22 * PAGE)))
    assert serve(*running, ask(prompt_of(0, 6 * PAGE, own=8 * PAGE))) == (6 * PAGE, 4 * PAGE)
    assert running[0].scheduler.report().load.restored_tokens
