"""Templates with the habits of published ones: each drops, refuses or garbles something."""

from dataclasses import dataclass

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}"
NEW_TURN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
HERMES_CALLS = (
    '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
)
DEEPSEEK_CALL = (
    "<｜tool▁call▁begin｜>{{ c.type }}<｜tool▁sep｜>{{ c.function.name }}\n"
    "```json\n{{ '' + c.function.arguments }}\n```<｜tool▁call▁end｜>"
)
LAST_SYSTEM = (
    "<s>{{ messages | selectattr('role', 'eq', 'system') "
    "| map(attribute='content') | list | last }}"
)
THINK_CUT = "{{ m.content.split('</think>')[-1] }}"


@dataclass(frozen=True)
class NoTemplate:
    """A checkpoint that is published without one."""

    model_type: str


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def by_role(**bodies):
    return each("".join(f"{{% if m.role == '{r}' %}}{b}{{% endif %}}" for r, b in bodies.items()))


COMPLETE = (
    "{% if tools is not none %}Tools: {{ tools | tojson }}{% endif %}"
    + each(
        TURN + "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% generation %}" + HERMES_CALLS + "{% endgeneration %}<|im_end|>"
    )
    + NEW_TURN
)
PLAIN = each(TURN + "<|im_end|>") + NEW_TURN
NO_RESULTS = (
    by_role(
        system="{{ m.content }} ",
        user="User: {{ m.content }} ",
        assistant="Bot: {{ m.content }}</s>",
    )
    + "{% if add_generation_prompt %}Bot:{% endif %}"
)
# Keeps only the last system message, cuts at </think>, and never closes a turn's calls.
DISTILLED = (
    LAST_SYSTEM
    + by_role(
        user="<｜User｜>{{ m.content }}",
        assistant="<｜Assistant｜>{% if m.content is none %}<｜tool▁calls▁begin｜>"
        "{% for c in m.tool_calls %}" + DEEPSEEK_CALL + "{% endfor %}"
        "{% else %}" + THINK_CUT + "</s>{% endif %}",
        tool="Result: {{ m.content }}",
    )
    + "{% if add_generation_prompt %}<｜Assistant｜><think>\n{% endif %}"
)
# Takes arguments as a string.
STRING_ARGUMENTS = (
    each(
        TURN + "{% if m.tool_calls %}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}"
        + DEEPSEEK_CALL + "{% endfor %}<｜tool▁calls▁end｜>{% endif %}</s>"
    )
    + NEW_TURN
)  # fmt: skip
# Takes one call, drops the text beside it, trims, and reads only the text of the first turn.
SINGLE_CALL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + each(
        "<|start_header_id|>{{ m.role }} {% if m.tool_calls and not loop.first %}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ m.tool_calls[0].function.name }}", '
        '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
        "{% else %}{{ m.content | trim }}{% endif %}</s>"
    )
    + "{% if add_generation_prompt %}<|start_header_id|>assistant {% endif %}"
)
# Knows only a user and an assistant, who must take turns.
ALTERNATING = (
    each(
        "{% if m.role not in ('user', 'assistant') or m.role == (loop.previtem or {}).role %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "</s>"
    )
    + NEW_TURN
)
# Puts the system message into the user's first turn, and so loses it if there is none.
FOLDED = "{% set head = namespace(text='') %}" + by_role(
    system="{% set head.text = m.content if loop.first else '' %}",
    user="[INST]{{ head.text }} {{ m.content }}{% set head.text = '' %}",
    assistant="{{ m.content }}</s>",
)
# Puts its role tokens together from pieces, and nothing between the system messages.
PIECED = (
    "<s>"
    + by_role(system="{{ m.content }}")
    + each(
        "{% if m.role != 'system' %}{{ '<｜' + m.role.title() + '｜>' }}{{ m.content }}{% endif %}"
    )
)
# The one for tools fails on a tool that has no description.
NAMED = [
    {"name": "default", "template": PLAIN},
    {
        "name": "tool_use",
        "template": "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
        "{{ t.function.parameters | tojson }}{% endfor %}" + PLAIN,
    },
]
TEMPLATES = {
    "complete": COMPLETE,
    "plain": PLAIN,
    "no results": NO_RESULTS,
    "distilled": DISTILLED,
    "string arguments": STRING_ARGUMENTS,
    "single call": SINGLE_CALL,
    "alternating": ALTERNATING,
    "folded": FOLDED,
    "pieced": PIECED,
    "named": NAMED,
}
