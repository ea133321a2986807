"""Structured output and forced calls, on a real chat model that drafts as it goes."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest

from tests.servers import EXACT, SMOLLM, serve

pytestmark = pytest.mark.xdist_group("grammars")

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("go", "look")]
QUESTION = [{"role": "user", "content": "Name a city."}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


@pytest.fixture(scope="module")
def server():
    drafting = ("--speculative-algorithm", "NGRAM", "--max-total-tokens", 8192)
    with serve("--model-path", SMOLLM, *EXACT, *drafting) as started:
        yield started


def complete(server, prompt="Go:", **fields):
    return server.call("/v1/completions", prompt=prompt, **{"max_tokens": 60} | fields)["choices"][
        0
    ]


def test_each_request_of_a_batch_keeps_its_own_grammar(server):
    asked = [
        {"regex": "[0-9]{3}-[a-c]{2}"},
        {"ebnf": 'root ::= ("yes" | "no") "!"', "min_tokens": 9, "ignore_eos": True},
        {"json_schema": json.dumps(CITY)},
        {"max_tokens": 8},
    ]
    alone = [complete(server, seed=3, **fields) for fields in asked]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda fields: complete(server, seed=3, **fields), asked)) == alone
    assert re.fullmatch(asked[0]["regex"], alone[0]["text"]) and alone[1]["text"] in ("yes!", "no!")
    jsonschema.validate(json.loads(alone[2]["text"]), CITY)
    assert [choice["finish_reason"] for choice in alone] == ["stop"] * 3 + ["length"]


def test_a_grammar_and_a_stop_hold_inside_a_run_of_accepted_drafts(server):
    prompt = "one two three four, " * 4 + "one"
    found = complete(server, prompt, temperature=0, regex="( two three four, one){3} two zero")
    assert found["text"] == " two three four, one" * 3 + " two zero"
    assert server.metric("spec_accept_length") > 1
    for stop, text in [
        ({"stop": "ee fo"}, " two thr"),
        ({"stop_regex": "t.{3}e f"}, " two three f"),
    ]:
        assert complete(server, prompt, temperature=0, **stop)["text"] == text


def test_json_cannot_loop_on_whitespace(server):
    spaces = dict.fromkeys(server.call("/tokenize", prompt=" \n")["tokens"] + [216, 198], 100)
    found = complete(server, response_format=FORMAT, logit_bias=spaces)
    jsonschema.validate(json.loads(found["text"]), CITY)


def test_forced_calls_and_formats_through_the_clients(server):
    client = openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="none")
    named = {"type": "function", "function": {"name": "look"}}
    reply = client.chat.completions.create(
        model="m", messages=QUESTION, tools=TOOLS, tool_choice=named
    )
    (call,) = reply.choices[0].message.tool_calls
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    response = client.responses.create(model="m", input="Name a city.", text=text)
    (block,) = anthropic.Anthropic(base_url=str(server.base_url), api_key="none").messages.create(
        model="m", messages=QUESTION, max_tokens=80, tools=[{"name": "go", "input_schema": CITY}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    ).content  # fmt: skip
    assert (call.function.name, block.name) == ("look", "go")
    for found in (
        json.loads(call.function.arguments),
        json.loads(response.output_text),
        block.input,
    ):
        jsonschema.validate(found, CITY)


def chained(length, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": "{"}, "json_schema: the schema is not"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "json_schema: "),
        ({"json_schema": {"enum": ["x" * 2**20]}}, "1 MiB"),
        (
            {"json_schema": chained(8000, lambda ref: {"type": "array", "items": ref})},
            "json_schema: ",
        ),
        ({"regex": "(?<=a)b"}, "look-"),
        ({"ebnf": "root ::= missing"}, "ebnf: "),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "only one of regex and ebnf"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"stop_regex": "(a{900}){900}"}, "stop_regex: "),
    ],
)
def test_a_bad_grammar_is_a_400_that_says_why(server, fields, cause):
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(
            server.post, "/v1/completions", json={"prompt": "a", "stream": True} | fields
        )
        while not asking.done():
            start = time.monotonic()
            assert server.get("/health").status_code == 200 and time.monotonic() < start + 2
            time.sleep(0.05)
    assert (
        asking.result().status_code == 400 and cause in asking.result().json()["error"]["message"]
    )


def test_a_batch_may_not_bring_a_grammar_for_each_of_many_prompts(server):
    params = [{"regex": f"a{number}"} for number in range(65)]
    reply = server.post("/generate", json={"text": ["a"] * 65, "sampling_params": params})
    assert reply.status_code == 400 and "64 different grammars" in reply.text
