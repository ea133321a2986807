"""Chat templates. They come with the model, so they run only in Jinja's sandbox."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from finback.config import Options, StartupError, read_text
from finback.server.chat.formats import TOOL_FORMATS, detect_tool_format
from finback.server.errors import ApiError
from finback.server.schemas import ChatRequest, Json, Message, joined
from finback.server.text.tokenizer import Tokenizer

TOOLS_PROMPT = """You can call these functions, each given as JSON:
{tools}

To call one, write the following, with its arguments as a JSON object:
{example}"""
BUILT_IN = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "llama-3": "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}"
    "<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
}
CONTINUE_HERE = "\0continue\0"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_source(folder: Path, tokenizer: Tokenizer) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    try:
        source = msgspec.convert(
            tokenizer.settings.get("chat_template") or "", str | list[dict[str, str]]
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"tokenizer_config.json has a bad chat_template: {error}") from error
    if isinstance(source, list):
        return next(
            (each.get("template", "") for each in source if each.get("name") == "default"), ""
        )
    return source


def _named_source(name: str) -> str:
    if name not in BUILT_IN and not Path(name).is_file():
        raise StartupError(
            f"--chat-template {name} is not a file, nor one of {', '.join(BUILT_IN)}"
        )
    return BUILT_IN.get(name) or read_text(Path(name))


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise StartupError(f"the chat template is broken: {error}") from error


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, options: Options) -> None:
        file, parser = options.chat_template, options.tool_call_parser
        self.source = _named_source(file) if file else _find_source(folder, tokenizer)
        self._template, self._tokens = _compile(self.source), tokenizer.named_tokens
        self._words = set(re.findall(r"\w+", self.source))
        parser = detect_tool_format(self.source) if parser == "auto" else parser
        self.tool_format = TOOL_FORMATS[parser]
        self.may_think = "think>" in self.source or options.reasoning_parser != "auto"

    def render(self, request: ChatRequest) -> str:
        if not self.source:
            advice = "use /v1/completions, or serve it with --chat-template"
            raise ApiError(f"this model has no chat template: {advice}", "messages")
        messages = list(map(self._plain, request.messages))
        if request.continue_final_message:
            messages[-1]["content"] += CONTINUE_HERE
        variables = request.template_variables() | self._tokens
        variables["add_generation_prompt"] = not request.continue_final_message
        if tools := request.offered_tools:
            variables["tools"] = tools
            if "tools" not in self._words:
                self._describe_tools(tools, messages)
        try:
            text = self._template.render(variables | {"messages": messages})
        except Exception as error:  # templates meet a bad conversation with any kind of error
            raise ApiError(f"messages: the chat template says: {error}", "messages") from error
        return text.rsplit(CONTINUE_HERE, 1)[0] if request.continue_final_message else text

    def _describe_tools(self, tools: list[Json], messages: list[Json]) -> None:
        """For a template that would drop the definitions."""
        described = "\n".join(_to_json(tool["function"]) for tool in tools)
        example = self.tool_format.write([("NAME", "ARGUMENTS")])
        prompt = TOOLS_PROMPT.format(tools=described, example=example)
        if messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + prompt
        else:
            messages.insert(0, {"role": "system", "content": prompt})

    def _plain(self, message: Message) -> Json:
        role, text = message.role, joined(message.content)
        if role == "developer" and role not in self._words:
            role = "system"
        # Past calls go in as the model wrote them. Stock templates drop some, or leave them open.
        if calls := [(c.function.name, c.function.arguments_text) for c in message.tool_calls]:
            gap = "\n" if text and not self.tool_format.around[0] else ""
            text += gap + self.tool_format.write(calls)
        extra = {key: value for key, value in (message.model_extra or {}).items() if value}
        return extra | {"role": role, "content": text}
