"""How each family of models writes a tool call."""

from dataclasses import dataclass

import regex


@dataclass(frozen=True)
class ToolFormat:
    call: str  # as the model writes one, with NAME and ARGUMENTS to be filled in
    head: str  # a pattern for all that comes before the arguments; its group is the name
    end: str  # the last thing in a call
    around: tuple[str, str] = ("", "")  # all of a turn's calls
    between: str = "\n"

    def pattern(self) -> regex.Pattern[str]:
        opening = f"(?:{self.around[0]}{SPACE})?" if self.around[0] else ""
        return regex.compile(SPACE + opening + self.head.replace(" ", SPACE) + SPACE + r"(?=\{)")

    def write(self, calls: list[tuple[str, str]]) -> str:
        before, _, after = self.call.partition("ARGUMENTS")
        written = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.around[0] + self.between.join(written) + self.around[1]


# Bounded, because text that may still become a call is held back and searched again.
SPACE, NAME = r"\s{0,16}", r"([\w.:/-]{1,128})"
BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
JSON_HEAD = r'\{ (?:"type" : "function" , )?"name" : "' + NAME + '" , "(?:arguments|parameters)" :'

TOOL_FORMATS = {
    "deepseekv3": ToolFormat(
        f"{BEGIN}function{SEPARATOR}NAME\n```json\nARGUMENTS\n```{END}",
        f"{BEGIN}function{SEPARATOR}{NAME} ```json",
        END,
        CALLS,
    ),
    "deepseekv31": ToolFormat(
        f"{BEGIN}NAME{SEPARATOR}ARGUMENTS{END}",
        f"{BEGIN}{NAME}{SEPARATOR}",
        END,
        CALLS,
        between="",
    ),
    "llama3": ToolFormat(
        '{"name": "NAME", "parameters": ARGUMENTS}',
        r"(?:<\|python_tag\|>)?" + JSON_HEAD,
        "}",
    ),
    "hermes": ToolFormat(
        '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
        f"<tool_call> {JSON_HEAD}",
        "</tool_call>",
    ),
}


def detect_tool_format(template: str) -> str:
    """A model whose template knows no calls is told to write Hermes's."""
    if SEPARATOR in template:
        return "deepseekv3" if "```json" in template else "deepseekv31"
    llama = "<|start_header_id|>" in template and "<tool_call>" not in template
    return "llama3" if llama else "hermes"
