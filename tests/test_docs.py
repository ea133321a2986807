"""The manual is true: its examples run, its links lead somewhere, and it lists every flag."""

import argparse
import re
import textwrap
from pathlib import Path

import pytest

from finback.server.flags import server_parser
from finback.server.flags.aliases import ALIASES
from finback.server.flags.own import default_of
from finback.server.flags.unsupported import NEUTRAL, REFUSED, SGLANG_IDLE, VLLM_IDLE
from tests.servers import EXACT, SMOLLM, serve

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def test_the_examples_run(capsys):
    examples = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "api.md").read_text())
    assert len(examples) == 4
    with serve("--model-path", SMOLLM, *EXACT) as server:
        for example in examples:
            exec(example.replace(":30000", f":{server.base_url.port}"), {})
            assert "Paris" in capsys.readouterr().out


def quoted(words):
    return ", ".join(f"`{word}`" for word in words)


def flag_tables():
    lines = []
    for group in server_parser()._action_groups[2:]:
        lines += [f"## {group.title[0].upper()}{group.title[1:]}", ""]
        lines += ["| Flag | Default | Meaning |", "|---|---|---|"]
        for action in group._group_actions:
            if action.help != argparse.SUPPRESS:
                names = quoted(action.option_strings or [action.metavar])
                meaning = re.sub(r"--[\w-]+", r"`\g<0>`", action.help)
                values = f". One of {quoted(action.choices)}" if action.choices else ""
                lines.append(f"| {names} | {default_of(action) or ''} | {meaning}{values} |")
        lines.append("")
    idle = sorted(flag for engine in (SGLANG_IDLE, VLLM_IDLE) for kind in engine for flag in kind)
    for title, flags in (("vLLM's spellings", ALIASES), ("Accepted, with no effect", idle)):
        lines += [f"## {title}", "", textwrap.fill(quoted(flags), 100, break_on_hyphens=False), ""]
    lines += ["## Refused", ""]
    lines += ["| Flags | Except | Why |", "|---|---|---|"]
    lines += [
        f"| {quoted(each.flags)} | {quoted(each.values)} | {each.reason} |" for each in NEUTRAL
    ]
    lines += [f"| {quoted(each.flags)} | | {each.reason} |" for each in REFUSED]
    return "\n".join(lines) + "\n"


def test_the_flags_page_matches_the_parser(tmp_path):
    page = (DOCS / "flags.md").read_text()
    wanted = tmp_path / "flags.md"
    wanted.write_text(page[: page.index("## ")] + flag_tables())
    assert page == wanted.read_text(), f"copy {wanted} to docs/"


@pytest.mark.parametrize("page", [*DOCS.glob("*.md"), *ROOT.glob("*.md")], ids=lambda p: p.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (file, anchor)
    for path in re.findall(r"[`\s]((?:\w+/)+\w+\.py)", text):
        assert (ROOT / path).exists() or (ROOT / "finback" / path).exists(), path
