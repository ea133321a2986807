"""For each spelling of calls that a template chooses: a template with its family's habits."""

from finback.server.chat.conversation import Call
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.chat.formats.mistral import MistralList, MistralWithIds
from finback.server.chat.formats.tagged import GlmInLines
from tests.server.chat.templates import NEW_TURN, TURN, NoTemplate, by_role, each

SYNTAXES = TOOL_FORMATS | {
    "glm in lines": GlmInLines(),
    "mistral with ids": MistralWithIds(),
    "mistral list": MistralList(),
}


def write(name, *calls):
    """From each call's name and arguments."""
    return SYNTAXES[name].write([Call("", *call) for call in calls])


def calls(body):
    return "{% for c in m.tool_calls %}" + body + "{% endfor %}"


def arguments(body):
    return "{% for key, value in c.function.arguments.items() %}" + body + "{% endfor %}"


def refuse(condition, why):
    return f"{{% if {condition} %}}{{{{ raise_exception('{why}') }}}}{{% endif %}}"


NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
LINE = "{{ '\\n' }}"  # Jinja drops a plain one after a block
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"

# Makes a tag of each key of a schema.
QWEN3_CODER = (
    "{% for t in tools or [] %}{% for key, value in t.function.items() %}"
    "<{{ key }}>{{ value | tojson }}{% endfor %}{% endfor %}"
    + each(
        TURN
        + calls(
            f"<tool_call>\n<function={NAME}>\n"
            + arguments(f"<parameter={{{{ key }}}}>\n{BARE}\n</parameter>\n")
            + "</function>\n</tool_call>"
        )
        + "<|im_end|>"
    )
    + NEW_TURN
)


def glm(gap):
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{BARE}</arg_value>{gap}"
    call = f"<tool_call>{NAME}{gap}{arguments(pair)}</tool_call>"
    return TOOLS + each("<s>{{ m.role }}" + THOUGHT + "{{ m.content }}" + calls(call)) + NEW_TURN


KIMI_END = "<|tool_call_end|>"
KIMI = (
    TOOLS
    + each(
        "<s>{{ m.role }}{{ m.tool_call_id }}" + THOUGHT + "{{ m.content }}"
        "{% if m.tool_calls %}<|tool_calls_section_begin|>"
        + calls("<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + KIMI_END)
        + "<|tool_calls_section_end|>{% endif %}<|im_end|>"
    )
    + NEW_TURN
)  # fmt: skip

# Calls and results do not count as turns.
MISTRAL_ORDER = "{% set seen = namespace(role='assistant') %}" + each(
    refuse("m.role not in ('user', 'assistant', 'tool') and not loop.first", "unknown role")
    + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refuse("m.role == seen.role", "roles must alternate")
    + "{% set seen.role = m.role %}{% endif %}"
)
MISTRAL_IDS = each(
    calls(refuse("c.id | length != 9", "bad id"))
    + refuse("m.role == 'tool' and m.tool_call_id | length != 9", "bad id")
)
LATEST_USER_TOOLS = (
    "{% if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    + TOOLS
    + "{% endif %}"
)
RESULT = "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}"
# Takes reasoning only as a part of the content.
MISTRAL = (
    MISTRAL_ORDER
    + TOOLS
    + by_role(
        system="<s>{{ m.content }}",
        user="[INST]{{ m.content }}",
        assistant="{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}"
        + calls(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}")
        + "</s>",
        tool="[TOOL_RESULTS]{{ m.content }}",
    )
)
# The next two drop the text beside calls, and give the tools only to a turn of the user's.
MISTRAL_WITH_IDS = (
    MISTRAL_ORDER
    + MISTRAL_IDS
    + by_role(
        system="<s>{{ m.content }}",
        user=LATEST_USER_TOOLS + "[INST]{{ m.content }}",
        assistant="{{ '' if m.tool_calls else m.content }}"
        + calls(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}")
        + "</s>",
        tool=RESULT,
    )
)
# Drops the system message unless the user's turn is the last.
MISTRAL_LIST = (
    MISTRAL_ORDER
    + MISTRAL_IDS
    + by_role(
        user=LATEST_USER_TOOLS + "[INST]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}",
        assistant="{% if m.tool_calls %}[TOOL_CALLS]["
        + calls(
            '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}'
        )
        + "]{% else %}{{ m.content }}{% endif %}</s>",
        tool=RESULT,
    )
)

# Takes one call and no text beside it, credits results to the latest call, shows only the top of
# a schema, and reads instructions only from the first message.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
    "<|start|>developer<|message|>"
    "{{ messages[0].content if messages[0].role in ('system', 'developer') else '' }}"
    "{% for t in tools or [] %}{{ ' // ' + t.function.description }} {{ t.function.name }}"
    "{% for key, schema in (t.function.parameters.properties or {}).items() %}"
    " // {{ schema.description }} {{ key }}: {{ schema.type }}{% endfor %}{% endfor %}<|end|>"
    "{% set latest = namespace(name=none) %}"
    + by_role(
        user="<|start|>user<|message|>{{ m.content }}<|end|>",
        assistant="{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        + refuse("m.content and m.thinking", "both text and thinking")
        + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}"
        f"<|end|>{{% endif %}}<|start|>assistant to=functions.{NAME}<|channel|>commentary json"
        f"<|message|>{JSON}<|call|>"
        "{% set latest.name = c.function.name %}{% else %}{% set latest.name = none %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}",
        tool=refuse("latest.name is none", "a result of no call")
        + "<|start|>functions.{{ latest.name }}<|message|>{{ m.content }}<|end|>",
    )
    + "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

FAMILIES = {
    "deepseekv32": NoTemplate("deepseek_v32"),
    "deepseekv4": NoTemplate("deepseek_v4"),
    "deepseekv41": NoTemplate("deepseek_v41"),
    "qwen3_coder": QWEN3_CODER,
    "glm": glm(""),
    "glm in lines": glm(LINE),
    "kimi_k2": KIMI,
    "mistral": MISTRAL,
    "mistral with ids": MISTRAL_WITH_IDS,
    "mistral list": MISTRAL_LIST,
    "gpt-oss": HARMONY,
}
