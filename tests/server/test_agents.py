"""What coding agents send, and what they need back."""

import json

import pytest

from tests.scripted import scripted
from tests.server.chat.templates import COMPLETE
from tests.server.chat.vocabularies import write_vocabulary

pytestmark = pytest.mark.xdist_group("agents")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CONTEXT = 2000
HELLO = {"role": "user", "content": "Hello."}
RING = {"name": "ring", "parameters": {"type": "object"}}
TOOLS = {
    CHAT: [{"type": "function", "function": RING}],
    RESPONSES: [{"type": "function"} | RING],
    MESSAGES: [{"name": "ring", "input_schema": RING["parameters"]}],
}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AA=="},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AA=="}},
}
every_route = pytest.mark.parametrize("route", TOOLS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A token for each byte, and tags that are marked special."""
    words = tmp_path_factory.mktemp("words")
    write_vocabulary(words, COMPLETE, tags="special")
    with scripted(CONTEXT, tokenizer_path=str(words)) as running:
        yield running


def body(route, *messages, **fields):
    return {"input" if route == RESPONSES else "messages": messages, "max_tokens": 500} | fields


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_tags_that_are_marked_special_are_read(server):
    server.say(f"<think>Hm.</think>Yes.<|unused|>{tagged('ring', {})}")
    reply = server.call(CHAT, **body(CHAT, HELLO, tools=TOOLS[CHAT]))
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")
    assert message["tool_calls"][0]["function"] == {"name": "ring", "arguments": "{}"}
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
    usage = server.call(RESPONSES, **body(RESPONSES, HELLO))["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": 5}


def test_stop_strings_watch_the_answer_and_not_the_reasoning(server):
    server.say("<think>a STOP b</think>c STOP d")
    (choice,) = server.call(CHAT, **body(CHAT, HELLO, stop="STOP"))["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        "a STOP b",
        "c ",
    )


def test_a_prefill_inside_think_continues_as_reasoning(server):
    server.say(" far</think>Done.")
    reply = server.call(
        MESSAGES, **body(MESSAGES, HELLO, {"role": "assistant", "content": "<think>So"})
    )
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == [
        " far",
        "Done.",
    ]


@pytest.mark.parametrize("cut", [{"max_tokens": 42}, {"stop": "bell"}])
def test_a_cut_call_is_never_reported_as_complete(server, cut):
    server.say(tagged("ring", {"a": "the bell"}))
    chat, response, message = (
        server.call(route, **body(route, HELLO, tools=tools, **cut))
        for route, tools in TOOLS.items()
    )
    assert chat["choices"][0]["finish_reason"] in ("length", "stop")
    assert [(i["type"], i["status"]) for i in response["output"]] == [
        ("function_call", "incomplete")
    ]
    assert message["stop_reason"] in ("max_tokens", "stop_sequence")
    assert [block["type"] for block in message["content"]] == ["text"]
    events = server.events(RESPONSES, **body(RESPONSES, HELLO, tools=TOOLS[RESPONSES], **cut))
    done = [event["item"]["status"] for event in events if event["type"].endswith("item.done")]
    assert done == ["incomplete"]


def test_only_the_item_that_the_limit_cut_is_incomplete(server):
    server.say(tagged("ring", {}) + "and more")
    asked = body(RESPONSES, HELLO, tools=TOOLS[RESPONSES], max_tokens=len(server.engine.tokens) - 2)
    assert [i["status"] for i in server.call(RESPONSES, **asked)["output"]] == [
        "completed",
        "incomplete",
    ]


def test_namespaced_and_custom_tools_make_the_round_trip(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH"'}
    tools = [
        {
            "type": "namespace",
            "name": "door",
            "description": "The front door.",
            "tools": TOOLS[RESPONSES],
        },
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    calls = tagged("door__ring", {"a": 1}) + tagged("patch", {"input": 'x\n"y"'})
    server.say(calls)
    events = server.events(RESPONSES, input=[HELLO], tools=tools)
    assert "The front door." in server.prompt and "PATCH" in server.prompt
    assert "web_search" not in server.prompt
    ring, patch = output = events[-1]["response"]["output"]
    assert (ring["type"], ring["namespace"], ring["name"]) == ("function_call", "door", "ring")
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", 'x\n"y"')
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    assert [e["delta"] for e in events if e["type"].endswith("call_input.delta")] == ['x\n"y"']
    results = [
        {
            "type": f"{item['type']}_output",
            "call_id": item["call_id"],
            "output": item["name"] + " ok",
        }
        for item in output
    ]
    server.call(
        RESPONSES, input=[HELLO, *output, {"type": "web_search_call"}, *results], tools=tools
    )
    assert calls.replace("\n{", "{").replace("}\n", "}") in server.prompt
    assert "ring ok" in server.prompt and "patch ok" in server.prompt


def test_tools_that_only_another_model_knows_are_refused_and_hosted_ones_left_out(server):
    assert (
        "local_shell"
        in server.refusal(RESPONSES, input="a", tools=[{"type": "local_shell"}])["message"]
    )
    bash = {"type": "bash_20250124", "name": "bash"}
    assert "bash_" in server.refusal(MESSAGES, **body(MESSAGES, HELLO, tools=[bash]))["message"]
    search = {"type": "web_search_20250305", "name": "web_search"}
    server.call(MESSAGES, **body(MESSAGES, HELLO, tools=[search, *TOOLS[MESSAGES]]))
    assert "ring" in server.prompt and "web_search" not in server.prompt


@pytest.mark.parametrize(
    ("route", "tool"),
    [
        (MESSAGES, TOOLS[CHAT][0]),
        (MESSAGES, TOOLS[RESPONSES][0]),
        (MESSAGES, {"type": "browser_toolset_20260801"}),
        (RESPONSES, {"type": "Function"} | RING),
        (RESPONSES, {"type": "namespace", "name": "a", "tools": [{"type": "tool"} | RING]}),
    ],
)
def test_a_callers_own_tool_never_passes_for_a_hosted_one(server, route, tool):
    refusal = server.refusal(route, **body(route, HELLO, tools=[tool]))
    assert refusal["message"].startswith("tools: ")


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (MESSAGES, {"input_examples": [{"title": "Ding"}]}),
        (RESPONSES, {"output_schema": {"title": "Ding"}}),
    ],
)
def test_all_of_a_tools_definition_reaches_the_model(server, route, field):
    tool = TOOLS[route][0] | {"description": "It rings."} | field
    server.call(route, **body(route, HELLO, tools=[tool]))
    assert server.prompt.index("It rings.") < server.prompt.index("Ding")


def test_earlier_items_reach_the_model_by_value_by_reference_and_by_response(server):
    server.say("<think>Pondering.</think>Noted.")
    first = server.call(RESPONSES, input=[HELLO])
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    summarised = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Pondering."}]}
    prompts = set()
    for fields in (
        {"input": [HELLO, *first["output"], HELLO]},
        {"input": [HELLO, summarised, first["output"][1], HELLO]},
        {"input": [HELLO, *references, HELLO]},
        {"input": [HELLO], "previous_response_id": first["id"]},
    ):
        server.call(RESPONSES, **fields)
        prompts.add(server.prompt)
    (prompt,) = prompts
    assert "assistant\nNoted.<think>Pondering.</think>" in prompt
    assert "item_9" in server.refusal(RESPONSES, 404, input=[{"id": "item_9"}])["message"]


@every_route
def test_an_image_is_refused_only_in_the_newest_user_message(server, route):
    pictured = {"role": "user", "content": [{"type": "text", "text": "See"}, IMAGES[route]]}
    assert "takes no images" in server.refusal(route, **body(route, HELLO, pictured))["message"]
    for later in ([HELLO], [{"role": "assistant", "content": "Hm"}, HELLO]):
        server.call(route, **body(route, pictured, *later))
        assert "See\n[image omitted]" in server.prompt


def test_what_a_tool_returns_becomes_its_text_or_a_placeholder(server):
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
    found = {"type": "tool_reference", "tool_name": "later"}
    use = {"type": "tool_use", "id": "1", "name": "ring", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    result["content"] = [IMAGES[MESSAGES], note, found]
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result, pdf]}]
    server.call(MESSAGES, **body(MESSAGES, HELLO, *turns))
    assert "Error: [image omitted]\nNote\nBuy milk\n[The tool later is available]" in server.prompt
    assert "[document omitted]" in server.prompt
    output = {"type": "function_call_output", "call_id": "1", "output": [IMAGES[RESPONSES]]}
    server.call(RESPONSES, input=[HELLO, output])
    assert "tool\n[image omitted]" in server.prompt


def test_tools_come_and_go_in_the_middle_of_a_conversation(server):
    added = {"type": "tool_definition", "definition": {"name": "knock", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ring"}},
    ]
    asked = body(MESSAGES, HELLO, {"role": "system", "content": changes}, tools=TOOLS[MESSAGES])
    server.call(MESSAGES, **asked)
    assert '"knock"' in server.prompt and '"ring"' not in server.prompt


def test_older_thinking_is_cleared_on_request(server):
    def thought(text):
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}

    turns = [HELLO, thought("First"), HELLO, thought("Second"), HELLO]
    for keep, kept in (("all", True), ({"type": "thinking_turns", "value": 1}, False)):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        server.call(MESSAGES, **body(MESSAGES, *turns, context_management={"edits": edits}))
        assert ("First" in server.prompt, "Second" in server.prompt) == (kept, True)


@every_route
def test_the_billing_line_is_dropped(server, route):
    texts = ("x-anthropic-billing-header: cc_version=2; cch=1a2b3;", "Be brief.")
    system = {"role": "system", "content": [{"type": "text", "text": text} for text in texts]}
    if route == MESSAGES:
        server.call(route, **body(route, HELLO, system=system["content"]))
    else:
        server.call(route, **body(route, system, HELLO))
    assert server.prompt.startswith("<|im_start|>system\nBe brief.")


def test_a_full_context_is_reported_in_each_apis_own_words(server):
    long = {"role": "user", "content": "a" * 3000}
    count = server.call(f"{MESSAGES}/count_tokens", messages=[long])["input_tokens"]
    assert count == server.call("/tokenize", messages=[long])["count"] == 3018
    chat, response, message = (server.refusal(route, **body(route, long)) for route in TOOLS)
    assert f"maximum context length is {CONTEXT} tokens" in chat["message"]
    assert "exceeds the context window" in response["message"]
    assert chat["code"] == response["code"] == "context_length_exceeded"
    assert message["message"] == f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    assert (
        "longer than the model's context length"
        in server.refusal("/generate", text="a" * 3000)["message"]
    )
    server.say("b" * 200)
    nearly = {"role": "user", "content": "a" * 1900}
    assert (
        server.call(MESSAGES, **body(MESSAGES, nearly))["stop_reason"]
        == "model_context_window_exceeded"
    )


def test_counting_is_never_truncated():
    with scripted(100, allow_auto_truncate=True) as server:
        asked = {"messages": [{"role": "user", "content": "word " * 300}]}
        assert server.call(f"{MESSAGES}/count_tokens", **asked)["input_tokens"] > 300
        assert server.call("/tokenize", **asked)["count"] > 300
        assert server.call(CHAT, **asked)["usage"]["prompt_tokens"] == 99


def test_truncation_drops_the_oldest_turns_and_keeps_the_task(server):
    items = [{"role": "developer", "content": "Rules"}, {"role": "user", "content": "Task"}]
    for turn in range(20):
        items.append(
            {"type": "function_call", "call_id": "1", "name": f"call{turn}_", "arguments": "{}"}
        )
        items.append({"type": "function_call_output", "call_id": "1", "output": f"got{turn}_" * 20})
    assert server.refusal(RESPONSES, input=items)["code"] == "context_length_exceeded"
    server.call(RESPONSES, input=items, truncation="auto")
    kept = [turn for turn in range(20) if f"call{turn}_" in server.prompt]
    assert (
        kept
        == [turn for turn in range(20) if f"got{turn}_" in server.prompt]
        == [*range(kept[0], 20)]
    )
    assert "Rules" in server.prompt and "Task" in server.prompt
    assert 0.6 * CONTEXT < len(server.submit.prompt) <= 0.75 * CONTEXT
