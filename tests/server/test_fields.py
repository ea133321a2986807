"""A known field is honoured or refused, on every route."""

import json
import re
from pathlib import Path

import pytest

from finback.server.schemas import SamplingParams
from finback.server.unsupported import NEUTRAL, REASONS
from tests.scripted import END, scripted

pytestmark = pytest.mark.xdist_group("fields")

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": QUESTION},
    "/v1/completions": {"prompt": "Hi"},
    "/generate": {"text": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": QUESTION},
}
every_route = pytest.mark.parametrize("route", BODIES)


def sampled(name, value):
    return lambda submit, _: getattr(submit.sampling, name) == value


def bound_by(words):
    return lambda submit, _: words in submit.grammar.text


def says(text):
    return lambda _, reply: json.dumps(text) in json.dumps(reply)


# The model says "one<|endoftext|> two three". Names that mean the same share a row.
FIELDS = [
    (
        "max_tokens max_completion_tokens max_output_tokens max_new_tokens",
        2,
        sampled("max_tokens", 2),
    ),
    ("min_tokens min_new_tokens", 3, sampled("min_tokens", 3)),
    ("temperature", 0.5, sampled("temperature", 0.5)),
    ("top_k", 7, sampled("top_k", 7)),
    ("top_p", 0.5, sampled("top_p", 0.5)),
    ("min_p", 0.5, sampled("min_p", 0.5)),
    ("repetition_penalty", 1.5, sampled("repetition_penalty", 1.5)),
    ("presence_penalty", 0.5, sampled("presence_penalty", 0.5)),
    ("frequency_penalty", 0.5, sampled("frequency_penalty", 0.5)),
    ("logit_bias", {"5": 1}, sampled("logit_bias", {5: 1})),
    ("allowed_token_ids", [5, 6], sampled("allowed_tokens", (5, 6))),
    ("seed sampling_seed", 9, sampled("seed", 9)),
    ("stop stop_sequences", [" th"], says("one two")),
    ("stop_regex", "t.o", says("one two")),
    ("stop_token_ids", [5], sampled("stop_tokens", {5, END})),
    ("ignore_eos", True, sampled("stop_tokens", set())),
    ("no_stop_trim include_stop_str_in_output", True, says("one two three")),
    ("skip_special_tokens", False, says("one<|endoftext|> two three")),
    ("cache_salt extra_key", "mine", lambda submit, _: "mine" in submit.cache_salt),
    ("priority", 4, lambda submit, _: submit.priority == 4),
    ("regex guided_regex", "ebb|flow", bound_by("ebb|flow")),
    ("ebnf guided_grammar", 'root ::= "ebb"', bound_by("ebb")),
    ("json_schema guided_json", {"const": "ebb"}, bound_by("ebb")),
    ("guided_choice", ["ebb", "flow"], bound_by("ebb|flow")),
    ("structured_outputs", {"choice": ["ebb", "flow"]}, bound_by("ebb|flow")),
]


@pytest.fixture(scope="module")
def server():
    with scripted() as running:
        yield running


def body_of(route, **fields):
    if not fields.keys() & set(FIELDS[0][0].split()):
        fields["max_tokens"] = 20
    return BODIES[route] | ({"sampling_params": fields} if route == "/generate" else fields)


@every_route
def test_each_sampling_field_works(server, route):
    server.say("one<|endoftext|> two three")
    for names, value, check in FIELDS:
        for name in names.split():
            stop = {"stop": " three"} if "no_stop_trim" in names else {}
            reply = server.call(route, **body_of(route, **{name: value}, **stop))
            assert check(server.submit, reply), name


def test_the_table_has_every_field_of_the_schema_and_of_the_manual():
    tested = {name for names, _, _ in FIELDS for name in names.split()} | {"n"}
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    tables = manual[manual.index("## Sampling") : manual.index("## Tools")]
    first_cells = "".join(re.findall(r"(?m)^\| (.*?) \|", tables))
    own_to_an_api = {"response_format", "text.format", "output_config.format"}
    assert set(re.findall(r"`(.*?)`", first_cells)) - own_to_an_api == tested
    assert set(SamplingParams.model_fields) <= tested


@every_route
def test_n_gives_choices_or_is_refused(server, route):
    reply = server.post(route, json=body_of(route, n=2))
    if route in ("/v1/responses", "/v1/messages"):
        assert reply.status_code == 400 and "n is not supported" in reply.text
    else:
        assert reply.status_code == 200 and len(server.engine.submits) == 2


@every_route
def test_what_finback_cannot_do_is_refused_by_name_unless_it_asks_for_nothing(server, route):
    everywhere = [
        name for reason, names in REASONS.items() if "route" not in reason for name in names
    ]
    assert {"lora_path", "image_data", "conversation", "functions", "bad_words"} <= set(everywhere)
    for name in everywhere:
        assert name in server.refusal(route, **body_of(route) | {name: "x"})["message"]
    nothing = dict.fromkeys(everywhere, False) | {k: NEUTRAL[k] for k in everywhere if k in NEUTRAL}
    server.call(route, **body_of(route) | nothing | {"lora_path": [None], "context_management": {}})
    inner = body_of(route, structural_tag="x")
    assert "structural_tag" in server.refusal(route, **inner)["message"]


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v1/responses", {"top_logprobs": 2}),
        ("/v1/responses", {"prompt": {"id": "stored"}}),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}),
        ("/v1/messages", {"prompt_logprobs": 1}),
        ("/v1/messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("/v1/messages", {"reasoning_effort": "high"}),
        ("/v1/responses", {"system": "Be brief."}),
        ("/v1/responses", {"reasoning_effort": "high"}),
        ("/v1/completions", {"messages": QUESTION}),
        (CHAT, {"instructions": "Be brief."}),
        (CHAT, {"previous_response_id": "resp_1"}),
        (CHAT, {"sampling_params": {"temperature": 0}}),
        (CHAT, {"echo": True}),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["b"]}}),
        (CHAT, {"response_format": {"type": "structural_tag"}}),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}),
        ("/v1/completions", {"tools": [{"type": "function"}]}),
    ],
)
def test_a_field_of_another_route_is_refused(server, route, field):
    assert next(iter(field)) in server.refusal(route, **body_of(route) | field)["message"]


def test_generate_refuses_sampling_fields_outside_sampling_params(server):
    for names, value, _ in FIELDS:
        for name in set(names.split()) - {"cache_salt", "extra_key", "priority"}:
            assert server.refusal("/generate", text="Hi", **{name: value})["param"] == name
    assert server.refusal("/generate", text="Hi", temperature=0)["param"] == "temperature"
    server.call("/generate", text="Hi", n=1, stop=[], ignore_eos=False)


def test_a_stored_response_is_not_passed_off_as_a_stream(server):
    path = f"/v1/responses/{server.call('/v1/responses', input='Hi')['id']}"
    assert server.get(path, params={"stream": True}).json()["error"]["param"] == "stream"
    assert server.get(path, params={"stream": False}).json()["status"] == "completed"


def test_salts_and_extra_keys_never_run_together(server):
    salts = set()
    for salt, key in (("ab", ""), ("a", "b"), ("", "ab")):
        server.call("/generate", text="Hi", cache_salt=salt, extra_key=key)
        salts.add(server.submit.cache_salt)
    assert len(salts) == 3


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
def test_token_ids_and_prompt_logprobs_come_in_vllms_shape(server, route):
    server.say("one two")
    body = body_of(route, return_token_ids=True, prompt_logprobs=1)
    reply = server.call(route, **body)
    (choice,) = reply["choices"]
    holder = reply if route == CHAT else choice
    prompt = server.submit.prompt
    assert (holder["prompt_token_ids"], choice["token_ids"]) == (
        prompt,
        [*server.engine.tokens, END],
    )
    assert choice["logprobs"] is None
    first, *scored = holder["prompt_logprobs"]
    assert first is None and len(scored) == len(prompt) - 1
    for token, entry in zip(prompt[1:], scored, strict=True):
        assert entry[str(token)]["logprob"] == -token / 100 and entry["100"]["rank"] == 1
    chunks = server.events(route, **body)
    assert (chunks[0] if route == CHAT else chunks[0]["choices"][0])["prompt_token_ids"] == prompt
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == choice["token_ids"]


def test_a_chat_may_end_without_a_new_turn(server):
    server.call(CHAT, messages=QUESTION, add_generation_prompt=False)
    assert server.prompt.endswith("Hi<|im_end|>\n")


def test_a_bad_row_of_a_batch_is_named(server):
    assert "prompt.1:" in server.refusal("/v1/completions", prompt=[[1], [10**6]])["message"]
