"""The model can tell which call each result answers, in whatever order they were sent."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.chat.templates import COMPLETE, TURN
from tests.server.chat.test_prompts import EVERY_TEMPLATE, TOOL, Model, calling, result, said

QUESTION = said("user", "Rain?")
ON_RESULTS = COMPLETE.replace(TURN, TURN + "{{ m.tool_call_id }}")
CALL_ID = "<tool_call>", "{{ c.id }}<tool_call>"
TEMPLATES = EVERY_TEMPLATE | {
    "ids on calls": COMPLETE.replace(*CALL_ID),
    "ids on results": ON_RESULTS,
    "ids on both": ON_RESULTS.replace(*CALL_ID),
}
SHOW_IDS = ["ids on both", "kimi_k2", "mistral with ids", "mistral list"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: Model(tmp_path_factory.mktemp("words"), TEMPLATES[name]))


def answers(*ids):
    return [result(each, f"={each}=") for each in ids]


def order(model, *messages):
    """The prompt's marked texts, with `_` for a place that is held."""
    prompt = model.text([QUESTION, *messages], tools=[TOOL])
    return " ".join(re.findall(r"=(\w+)=", prompt.replace("[no result]", "=_=")))


@pytest.mark.parametrize("name", TEMPLATES)
@settings(derandomize=True, max_examples=12, deadline=None)
@given(st.permutations("abc"), st.permutations("ab"))
def test_results_go_in_call_order_unless_the_prompt_shows_ids(model, name, first, second):
    messages = [calling(*"abc"), *answers(*first), calling(*"ab"), *answers(*second)]
    wanted = first + second if name in SHOW_IDS else "abcab"
    assert order(model(name), *messages) == " ".join(wanted)


@pytest.mark.parametrize("name", ["complete", "no results", "deepseekv32"])
@pytest.mark.parametrize(
    ("calls", "results", "wanted"),
    [
        ("abc", ["c", "x", "a"], "a x c"),  # an unknown id answers the call that is left
        ("ab", ["y", "x"], "y x"),
        ("ab", ["x", "b", "a"], "a b x"),
        ("abc", ["c", "a"], "a _ c"),
        ("abc", ["b"], "_ b"),
        ("ab", ["a", "a", "b"], "a b a"),
        ("ab", ["b", "b"], "_ b b"),
        ("aba", ["a", "a", "b"], "a b a"),
    ],
)
def test_ids_that_are_unknown_absent_or_repeated(model, name, calls, results, wanted):
    assert order(model(name), calling(*calls), *answers(*results)) == wanted


@pytest.mark.parametrize("name", ["complete", "ids on both", "gpt-oss"])
@pytest.mark.parametrize("ids", ["abc", ["", "", ""]])
def test_a_result_without_an_id_goes_by_its_tools_name_or_else_in_order(model, name, ids):
    turn = calling(*ids)
    turn["tool_calls"][2]["function"] = {"name": "now", "arguments": {}}
    results = [said("tool", "=now=", name="now"), said("tool", "=1="), said("tool", "=2=")]
    assert order(model(name), turn, *results) == "1 2 now"


def test_results_are_gathered_from_beyond_other_messages(model):
    complete = model("complete")
    a, b, c = answers(*"abc")
    assert order(complete, calling(*"ab"), b, said("user", "=u="), a) == "a b u"
    assert order(complete, calling("a"), calling("b"), b, a) == "a b"
    assert order(complete, calling(*"ab"), a, calling("c", content="=t="), c, b) == "a b t c"


def test_ids_that_the_prompt_leaves_out_or_repeats_are_not_relied_on(model):
    both = model("ids on both")
    assert order(both, calling(*"aba"), *answers(*"baa")) == "a b a"
    broken = calling(*"ab")  # so finback writes these calls, and with no ids
    broken["tool_calls"][0]["function"] = {"name": "sky", "arguments": "{"}
    assert order(both, broken, *answers(*"ba")) == "a b"


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("complete", [calling(*"abc"), *answers(*"ab")]),
        ("complete", [calling(*"ab"), *answers("a"), QUESTION, *answers("b")]),
        ("complete", [calling("a"), calling("b"), *answers(*"ab")]),
        ("complete", [calling("a"), QUESTION, calling("a", "b"), *answers(*"ab")]),
        ("complete", [*answers("x"), calling("a"), *answers(*"aax")]),
        ("ids on both", [calling(*"abc"), *answers(*"cb")]),
        ("ids on both", [calling(*"ab"), *answers("x", "")]),
    ],
)
def test_what_the_model_can_match_has_transformers_ids(model, name, messages):
    messages = [QUESTION, *messages]
    assert model(name).tokens(messages) == model(name).transformers(messages)


def test_a_late_or_unnamed_result_gets_its_calls_new_id(model):
    messages = [
        calling(*"ab"),
        result("", "=A"),
        calling("c"),
        result("c", "=C"),
        result("b", "=B"),
    ]
    prompt = model("kimi_k2").text([QUESTION, *messages])
    assert re.findall(r"sky:(\d=.)", prompt) == ["0=A", "2=C", "1=B"]
