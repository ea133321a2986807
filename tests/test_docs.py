"""The manual's Python examples run as written, but for the port."""

import re
from pathlib import Path

from tests.servers import EXACT, SMOLLM, serve

DOCS = Path(__file__).parents[1] / "docs"


def test_the_examples_run(capsys):
    examples = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "api.md").read_text())
    assert len(examples) == 4
    with serve("--model-path", SMOLLM, *EXACT) as server:
        for example in examples:
            exec(example.replace(":30000", f":{server.base_url.port}"), {})
            assert "Paris" in capsys.readouterr().out
