"""The official clients, streamed and not, through reasoning and a whole tool round trip."""

import json

import anthropic
import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.server.api.responses.store import Store
from finback.server.chat.conversation import Message
from finback.server.errors import ApiError
from tests.scripted import scripted

pytestmark = pytest.mark.xdist_group("dialects")
KEY = "secret"
SKY = {"name": "sky", "description": "The weather", "parameters": {"type": "object"}}
CALL = '<tool_call>\n{"name": "sky", "arguments": {"city": "Tromsø 🌍"}}\n</tool_call>'
ASKING = f"<think>\nLook it up.\n</think>\nOne moment.\n{CALL}"
QUESTION = {"role": "user", "content": "Rain?"}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    with scripted(api_key=(KEY,), reasoning_parser="qwen3", enable_cache_report=True) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def http(server):
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as connected:
        yield connected


def assert_prompt_has_the_round_trip(prompt):
    assert json.dumps(SKY) in prompt
    assert f"assistant\nOne moment.\n{CALL}<|im_end|>\n<|im_start|>tool\nwet<|im_end|>" in prompt


def chat(client, stream, **body):
    if not stream:
        return client.chat.completions.create(model="m", **body).choices[0]
    with client.chat.completions.stream(model="m", **body) as events:
        events.until_done()
        return events.current_completion_snapshot.choices[0]


@streamed_or_not
def test_chat_tool_round_trip(server, client, stream):
    tools = [{"type": "function", "function": SKY}]
    server.say(ASKING)
    choice = chat(client, stream, messages=[QUESTION], tools=tools)
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "sky")
    assert json.loads(call.function.arguments) == {"city": "Tromsø 🌍"}
    server.say("Yes.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    choice = chat(client, stream, messages=[QUESTION, message.model_dump(), result], tools=tools)
    assert (choice.message.content, choice.finish_reason) == ("Yes.", "stop")
    assert_prompt_has_the_round_trip(server.prompt)


@streamed_or_not
@pytest.mark.parametrize("stored", [False, True])
def test_responses_tool_round_trip(server, client, stream, stored):
    def respond(**body):
        body |= {"model": "m", "tools": [{"type": "function", **SKY}], "store": stored}
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            numbers = [event.sequence_number for event in events]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    server.say(ASKING)
    first = respond(input="Rain?", instructions="Be brief.")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("sky", {"city": "Tromsø 🌍"})
    assert "Be brief." in server.prompt
    server.say("Yes.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    if stored:
        assert client.responses.retrieve(first.id).output_text == first.output_text
        second = respond(input=[result], previous_response_id=first.id)
    else:
        with pytest.raises(openai.NotFoundError):
            respond(input=[result], previous_response_id=first.id)
        second = respond(input=[QUESTION, *(item.model_dump() for item in first.output), result])
    assert (second.output_text, second.status) == ("Yes.", "completed")
    assert_prompt_has_the_round_trip(server.prompt)


@streamed_or_not
def test_anthropic_tool_round_trip(server, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
    tool = {"name": "sky", "description": "The weather", "input_schema": SKY["parameters"]}

    def send(*messages, **more):
        body = {"model": "m", "messages": messages, "tools": [tool], "max_tokens": 200} | more
        if not stream:
            return client.messages.create(**body)
        with client.messages.stream(**body) as events:
            return events.get_final_message()

    server.say(ASKING)
    first = send(QUESTION)
    thinking, text, use = first.content
    assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
    assert (first.stop_reason, use.name, use.input) == ("tool_use", "sky", {"city": "Tromsø 🌍"})
    counted = client.messages.count_tokens(model="m", messages=[QUESTION], tools=[tool])
    assert counted.input_tokens == first.usage.input_tokens
    server.say("Yes. It pours.")
    said = {"role": "assistant", "content": [block.model_dump() for block in first.content]}
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "wet"}
    second = send(QUESTION, said, {"role": "user", "content": [result]}, stop_sequences=[" It"])
    assert (second.content[0].text, second.stop_reason) == ("Yes.", "stop_sequence")
    assert_prompt_has_the_round_trip(server.prompt)
    with pytest.raises(anthropic.BadRequestError) as refusal:
        send(QUESTION, max_tokens=-1)
    assert refusal.value.body["type"] == "error"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.sampled_from([ASKING, CALL, "🌍é", "abab", " a"]), max_size=3).map("".join),
    st.lists(st.sampled_from(["aba", "bab", "é", "up.", "</tool"]), max_size=2),
    st.integers(1, 120),
    st.integers(1, 7),
)
def test_streamed_equals_unstreamed(server, client, output, stop, limit, group):
    def summary(stream):
        server.say(output, group if stream else 1000)
        asked = {"stop": stop, "max_tokens": limit, "logprobs": True}
        tools = [{"type": "function", "function": SKY}]
        choice = chat(client, stream, messages=[QUESTION], tools=tools, **asked)
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or []]
        logprobs = [(entry.bytes, entry.logprob) for entry in choice.logprobs.content]
        texts = message.content or "", getattr(message, "reasoning_content", None)
        return texts, calls, logprobs, choice.finish_reason

    assert summary(stream=True) == summary(stream=False)


def test_options_that_turn_parsing_off_or_continue_a_message(server, client):
    server.say(ASKING)
    asked = {"tools": [{"type": "function", "function": SKY}], "tool_choice": "none"}
    extra = {"separate_reasoning": False, "continue_final_message": True}
    begun = {"role": "assistant", "content": "Well, "}
    choice = chat(client, False, messages=[QUESTION, begun], extra_body=extra, **asked)
    assert choice.message.content == ASKING
    assert server.prompt.endswith("assistant\nWell, ") and "sky" not in server.prompt


def test_stored_responses_are_bounded():
    store = Store(capacity=100)
    for name in "abcdef":
        store.put({"id": name}, [Message("user", "x" * 10)])
    assert store.history("f") == [Message("user", "x" * 10)]
    with pytest.raises(ApiError):
        store.history("a")


def test_the_key_guards_all_but_health_and_metrics(server, http):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path in ("/v1/models", "/server_info", "/flush_cache", "/unknown", "/health/"):
            assert stranger.get(path).status_code == 401
            assert stranger.get(path, headers={"authorization": b"Bearer \xe9"}).status_code == 401
        assert stranger.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert [stranger.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
    assert KEY not in http.get("/server_info").text


def test_a_logged_prompt_cannot_forge_a_line(caplog):
    with scripted(log_requests=True) as server, caplog.at_level("INFO", "finback"):
        body = {"prompt": "a\n00:00:00 ERROR forged"}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, trust_env=False)
        httpx.get(f"{server.url}/health", trust_env=False)  # the line follows the reply
    (line,) = (text for text in caplog.messages if "forged" in text)
    assert "\n" not in line and reply.headers["x-request-id"] in line
