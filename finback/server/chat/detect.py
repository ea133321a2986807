"""Choosing a checkpoint's chat format, by what its template does and by the flags."""

from functools import cache
from pathlib import Path

from finback.config import Options
from finback.server.chat.format import ChatFormat, Findings, Variant
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.chat.formats.harmony import Harmony
from finback.server.chat.harmony.format import HarmonyFormat
from finback.server.chat.probes import Probes
from finback.server.chat.reasoning import MISTRAL_THINK, THINK, ReasoningTags
from finback.server.chat.sources import find_sources
from finback.server.chat.template import Template
from finback.server.text.tokenizer import Tokenizer


def _reasoning_tags(flag: str, probes: Probes, tokenizer: Tokenizer) -> ReasoningTags | None:
    if flag != "auto":
        return MISTRAL_THINK if flag == "mistral" else THINK
    known = (THINK, MISTRAL_THINK)
    written = [tags for tags in known if probes.reasons(tags)]
    held = [tags for tags in known if tags.closing in tokenizer.added]
    return next(iter(written + held), None)


def detect_format(
    folder: Path, tokenizer: Tokenizer, options: Options, model_type: str = ""
) -> ChatFormat:
    sources, kind = find_sources(folder, tokenizer, model_type, options.chat_template)
    source = sources.get("default", "")
    compiled = cache(lambda source: Template(source, tokenizer.named_tokens))
    plain = Probes(compiled(source), with_tools=False)
    for_tools = Probes(compiled(sources.get("tool_use", source)), with_tools=True)

    # Harmony is one format for both reasoning and calls, so either flag names it.
    name = "gpt-oss" if options.reasoning_parser == "gpt-oss" else options.tool_call_parser
    syntax = for_tools.call_syntax(TOOL_FORMATS.get(name))
    found = _reasoning_tags(options.reasoning_parser, plain, tokenizer)
    # Some templates keep past reasoning only if there are tools.
    tags = for_tools.spaced_as_written(plain.spaced_as_written(found or THINK))
    findings = Findings(
        syntax,
        tags,
        failure_on_calls=None if name in TOOL_FORMATS else for_tools.failure_on_calls(),
        may_reason=found is not None,
        always_reasons=options.reasoning_parser == "deepseek-r1",
        plain=Variant(plain.template, plain.abilities(syntax, tags)),
        for_tools=Variant(for_tools.template, for_tools.abilities(syntax, tags)),
        written="\0".join([*sources.values(), *plain.prompts, *for_tools.prompts]),
    )
    if isinstance(syntax, Harmony):
        kind = HarmonyFormat
    return kind(tokenizer, findings)
