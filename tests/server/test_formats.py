"""Each family's tool loop with no flag, on every chat API, streamed or not."""

import json

import anthropic
import openai
import pytest

from tests.scripted import scripted
from tests.server.chat.families import FAMILIES, write
from tests.server.chat.templates import NoTemplate
from tests.server.chat.test_parser import thought
from tests.server.chat.test_result_order import SHOW_IDS
from tests.server.chat.vocabularies import write_vocabulary

pytestmark = pytest.mark.xdist_group("formats")

SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
ARGUMENTS = {"zip": "90210", "days": 2}
QUESTION = {"role": "user", "content": "Rain?"}


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    words = tmp_path_factory.mktemp("words")
    write_vocabulary(words, FAMILIES[request.param], tags="special")
    template = FAMILIES[request.param]
    model_type = template.model_type if isinstance(template, NoTemplate) else None
    with scripted(tokenizer_path=str(words), model_type=model_type) as running:
        running.family = request.param
        yield running


def chat(server, streamed):
    """Yields the reasoning, the text and the arguments. Then it sends the result."""
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
    tools = [{"type": "function", "function": {"name": "sky", "parameters": SCHEMA}}]
    asked = {"model": "any", "tools": tools, "reasoning_effort": "high"}
    if streamed:
        with api.stream(messages=[QUESTION], **asked) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = api.create(messages=[QUESTION], **asked).choices
    message = choice.message
    (call,) = message.tool_calls
    assert choice.finish_reason == "tool_calls"
    yield message.reasoning_content, message.content, json.loads(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    api.create(messages=[QUESTION, message, result], **asked)


def responses(server, streamed):
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses
    asked = {"model": "any", "tools": [{"type": "function", "name": "sky", "parameters": SCHEMA}]}
    asked["reasoning"] = {"effort": "high"}
    if streamed:
        with api.stream(input=[QUESTION], **asked) as stream:
            reply = stream.get_final_response()
    else:
        reply = api.create(input=[QUESTION], **asked)
    reasoning, _, call = reply.output
    assert call.status == "completed"
    assert reply.usage.input_tokens_details.cache_write_tokens == 0
    yield reasoning.content[0].text, reply.output_text, json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    api.create(input=[result], previous_response_id=reply.id, **asked)


def messages(server, streamed):
    api = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    asked = {"model": "any", "max_tokens": 500, "tools": [{"name": "sky", "input_schema": SCHEMA}]}
    asked["thinking"] = {"type": "adaptive"}
    if streamed:
        with api.stream(messages=[QUESTION], **asked) as stream:
            reply = stream.get_final_message()
    else:
        reply = api.create(messages=[QUESTION], **asked)
    reasoning, text, call = reply.content
    assert reply.stop_reason == "tool_use"
    yield reasoning.thinking, text.text, call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    api.create(messages=[QUESTION, *turns], **asked)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", [chat, responses, messages])
def test_a_call_comes_back_and_its_result_goes_in(server, loop, streamed):
    name = server.family
    server.say(thought(name, "Hm.", "Wait.") + write(name, ("sky", json.dumps(ARGUMENTS))))
    assert list(loop(server, streamed)) == [("Hm.", "Wait.", ARGUMENTS)]
    assert server.prompt.index("Wait.") < server.prompt.index("90210") < server.prompt.index("wet")


def test_stop_strings_see_only_the_answer_and_reasoning_is_counted(server):
    output = thought(server.family, "a STOP b", "c STOP d")
    server.say(output)
    asked = {"messages": [QUESTION], "stop": ["STOP", "assistant"], "thinking": True}
    reply = server.call("/v1/chat/completions", **asked)
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("a STOP b", "c ")
    tokenizer = server.service.tokenizer
    counted = tokenizer.decode(server.engine.tokens[: reply["usage"]["reasoning_tokens"]])
    assert counted.endswith(("b\n</think>", "b[/THINK]", "b<|end|>"))


def two_calls_on_chat(ids):
    calls = [{"id": each, "function": {"name": "sky"}} for each in "ab"]
    results = [{"role": "tool", "tool_call_id": each, "content": f"={each}="} for each in ids]
    turns = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    return "/v1/chat/completions", {"messages": turns}


def two_calls_on_responses(ids):
    call = {"type": "function_call", "name": "sky", "arguments": "{}"}
    calls = [call | {"call_id": each} for each in "ab"]
    results = [{"type": "function_call_output", "call_id": i, "output": f"={i}="} for i in ids]
    return "/v1/responses", {"input": [QUESTION, *calls, *results]}


def two_calls_on_messages(ids):
    calls = [{"type": "tool_use", "id": each, "name": "sky", "input": {}} for each in "ab"]
    results = [{"type": "tool_result", "tool_use_id": i, "content": f"={i}="} for i in ids]
    turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    return "/v1/messages", {"messages": [QUESTION, *turns], "max_tokens": 9}


@pytest.mark.parametrize("api", [two_calls_on_chat, two_calls_on_responses, two_calls_on_messages])
def test_results_sent_out_of_order_can_be_matched_to_their_calls(server, api):
    route, body = api("ba")
    server.say("Yes.")
    server.call(route, **body)
    as_sent = server.prompt.index("=b=") < server.prompt.index("=a=")
    assert as_sent == (server.family in SHOW_IDS)
