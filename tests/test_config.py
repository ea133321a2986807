"""A checkpoint's settings, as people write them."""

import json

import pytest

from finback.config import StartupError, read_shape
from tests.checkpoints import CONFIGS

FILES = ["config.json", "generation_config.json"]


def write_end_tokens(folder, file, given):
    """Llama 3's config, where only `file` names end tokens."""
    config = json.loads((CONFIGS / "Meta-Llama-3-8B" / "config.json").read_text())
    del config["eos_token_id"]
    contents = {"config.json": config, "generation_config.json": {}}
    contents[file]["eos_token_id"] = given
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        (7, (7,)),
        ("7", (7,)),
        (7.0, (7,)),
        (" 7.0", (7,)),
        ([9, "7", 0.0, 7], (0, 7, 9)),
        (None, ()),
        ([-1, 7, 128256], (7,)),
    ],
)
def test_end_tokens_are_read_however_they_are_spelt(tmp_path, file, given, tokens):
    write_end_tokens(tmp_path, file, given)
    assert read_shape(tmp_path).end_tokens == tokens


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("given", ["</s>", 7.5, True, [7, "end"], [[7]], {"id": 7}])
def test_an_unreadable_end_token_is_refused_by_name(tmp_path, file, given):
    write_end_tokens(tmp_path, file, given)
    with pytest.raises(StartupError, match=f"^{file} has a bad eos_token_id"):
        read_shape(tmp_path)


def test_end_tokens_come_from_both_files_with_overrides_applied(tmp_path):
    write_end_tokens(tmp_path, "generation_config.json", [7, 8])
    assert read_shape(tmp_path, {"eos_token_id": "3"}).end_tokens == (3, 7, 8)
