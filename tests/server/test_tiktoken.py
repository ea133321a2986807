"""Kimi's vocabulary, in a made-up `tiktoken.model` of the published layout."""

import json
from base64 import b64encode

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tiktoken._educational import bpe_train

from finback.config import StartupError
from finback.config.tiktoken import SPECIAL_IDS, SPLIT
from finback.config.tokenizer import tokenizer_json
from finback.server.text.tokenizer import Tokenizer

TEXT = "It's aaaaaaa HTTPServer, 12345 中文abc中 déjà vu!\r\n/  \n\n   abab baba 😀"
RANKS = bpe_train(TEXT * 2, 256 + 50, r"(?s).{1,9}", visualise=None)
RANKS[b" whole"] = len(RANKS)  # no merge leads to it
NAMED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_middle|>": 17, "[PAD]": 255}
SPECIAL = {text: len(RANKS) + offset for text, offset in NAMED.items()}
LINES = [f"{b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items()]


def load(folder, lines=LINES, special=SPECIAL, **encoding):
    (folder / "tiktoken.model").write_text("".join(lines), **encoding)
    listed = {token: {"content": text, "special": True} for text, token in special.items()}
    config = {"eos_token": "[EOS]", "added_tokens_decoder": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, len(RANKS) + SPECIAL_IDS)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return load(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def theirs():
    return tiktoken.Encoding("kimi", pat_str=SPLIT, mergeable_ranks=RANKS, special_tokens=SPECIAL)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from([*TEXT, *TEXT.split(" "), " whole", *SPECIAL])).map("".join))
def test_the_ids_are_tiktokens(ours, theirs, text):
    tokens = ours.encode(text).tokens
    assert tokens == theirs.encode(text, allowed_special="all")
    assert ours.decode(tokens) == text


def test_text_is_split_as_kimi_splits_it(ours):
    text = "It's HTTPServer中文abc 1234!\n/"
    spans = [span for _, span in ours.backend.pre_tokenizer.pre_tokenize_str(text)]
    pieces = ["It's", " HTTPServer", "中文", "abc", " ", "123", "4", "!\n", "/"]
    assert [text[start:end] for start, end in spans] == pieces


def test_a_turn_ends_at_im_end_though_no_config_says_so(ours):
    assert ours.end_tokens == {SPECIAL["[EOS]"], SPECIAL["<|im_end|>"]}


def test_a_grammar_can_follow_it(tmp_path):
    ours = load(tmp_path, encoding="utf-8-sig", newline="\r\n")
    words = LLTokenizer(tokenizer_json(tmp_path), eos_token=SPECIAL["<|im_end|>"])
    matcher = LLMatcher(words, LLMatcher.grammar_from_regex("中文a+"))
    assert ours.spells_bytes and matcher.consume_tokens(ours.encode("中文aaaa").tokens)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"lines": ["version https://git-lfs.github.com/spec/v1\n"]}, "line 1 is not base64"),
        ({"lines": LINES[:-5]}, f"goes on from {len(RANKS)}"),
        ({"lines": LINES[:300] + LINES[301:]}, "a rank is missing"),
        ({"lines": LINES[:100]}, "a byte has no token"),
        ({"special": {"[EOS]": len(RANKS)}}, "does not say how to split"),
    ],
)
def test_a_file_that_is_damaged_or_not_kimis_is_refused(tmp_path, files, cause):
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, **files)
