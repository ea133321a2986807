"""A chat's history is tokenised once, and its ids are those of a fresh tokenisation."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from finback.server.chat.reserved import FLAGS, ReservedTokens
from finback.server.chat.token_cache import ENTRY_BYTES, TokenCache
from finback.server.text.tokenizer import Tokenizer
from tests.scripted import scripted

MARKUP = ["<|a|>", "[b]"]
WORDS = ["x", "xy", " ", "  ", "\n", "e", "\u0301", "é", "word"]
# Each is a normaliser and a pre-tokenizer. Most treat the start or the end of a text specially.
PIPELINES = {
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "llama 2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "always": (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "strip": (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
}
token_flags = st.fixed_dictionaries(dict.fromkeys(FLAGS, st.booleans()))


def trained(pipeline, flags):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = PIPELINES[pipeline]
    corpus = [first + second for first in WORDS for second in WORDS]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    backend.add_tokens([tokenizers.AddedToken(word, **flags[word]) for word in MARKUP])
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder), backend.get_vocab_size())


@pytest.mark.parametrize("pipeline", PIPELINES)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    flags=st.fixed_dictionaries(dict.fromkeys(MARKUP, token_flags)),
    turns=st.lists(st.lists(st.sampled_from(WORDS + 3 * MARKUP), max_size=8), max_size=6),
)
def test_a_growing_text_has_the_ids_of_a_whole_one(pipeline, flags, turns):
    reserved = ReservedTokens(trained(pipeline, flags), MARKUP)
    cache = TokenCache(reserved.encode)
    text = ""
    for turn in turns:
        text += "".join(turn)
        parts = reserved.parts(text)
        assert [cache.encode(parts, "owner")] == reserved.encode(["".join(parts)])


def test_the_least_recent_parts_make_room():
    encode = mock.Mock(side_effect=lambda parts: [[*part.encode()] for part in parts])
    cache = TokenCache(encode, capacity=2 * (ENTRY_BYTES + 4))
    huge = "h" * ENTRY_BYTES
    for parts, tokenised in [("aba", "ab"), ("ac", "c"), ([huge], [huge]), ("abc", "b")]:
        assert cache.encode(list(parts), "owner") == [*"".join(parts).encode()]
        encode.assert_called_with(list(tokenised))


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/v1/messages/count_tokens", "messages"),
        ("/tokenize", "messages"),
    ],
)
def test_only_the_same_key_and_salt_reuse_a_history(server, route, field):
    history = [{"role": "user", "content": f"A secret of {route}"}]
    later = [*history, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "On"}]
    cache = server.service.chat._token_cache

    def reads_the_secret(messages, key, **fields):
        server.headers["x-api-key"] = key
        with mock.patch.object(cache, "_encode", wraps=cache._encode) as encode:
            server.call(route, **{field: messages}, max_tokens=1, **fields)
        return "secret" in str(encode.call_args_list)

    assert reads_the_secret(history, "one")
    assert not reads_the_secret(later, "one")
    assert reads_the_secret(later, "two")
    assert reads_the_secret(later, "one", cache_salt="salt")
    assert reads_the_secret(later, "one", extra_key="salt")
    assert not reads_the_secret(later, "one", cache_salt="salt")


@pytest.fixture(scope="module")
def server():
    with scripted(api_key=("one", "two")) as running:
        yield running
