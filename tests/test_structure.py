"""Seams that import-linter cannot see."""

import ast
import re
from pathlib import Path

import finback

PACKAGE = Path(finback.__file__).parent
KNOW_MLA = (
    "config/attention.py",
    "config/families/",
    "layers/attention.py",
    "layers/mla.py",
    "kernels/attention/",
)
MLA_NAMES = re.compile(r"MLA|(^|_)mla|latent|lora_rank|^expanded$")


def identifiers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        for field in ("id", "attr", "name", "module"):
            if isinstance(value := getattr(node, field, None), str):
                yield from value.split(".")


def test_only_attention_knows_whether_it_is_mla():
    knowing = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(MLA_NAMES.search, identifiers(path)))
    }
    assert "layers/mla.py" in knowing
    assert [path for path in knowing if not path.startswith(KNOW_MLA)] == []
