"""Tokenising and streamed text."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from finback.config import StartupError, model_folder
from finback.server.text.detokenizer import Detokenizer
from finback.server.text.length import SLICE, overflow
from finback.server.text.stops import StopMatcher, Stops
from finback.server.text.tokenizer import Tokenizer
from tests.servers import SMOLLM

LETTERS = st.text("ab é🌍", max_size=30)


@pytest.fixture(scope="module")
def smollm():
    return Tokenizer(model_folder(SMOLLM), 49200)


@settings(derandomize=True, max_examples=500)
@given(LETTERS, st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3), st.data())
def test_text_is_the_same_however_the_bytes_are_cut(text, stops, data):
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    wanted = text[: min(ends)[1]] if ends else text
    detokenizer, matcher = Detokenizer(), StopMatcher(Stops(stops))
    rest, found = text.encode(), ""
    while rest and not matcher.matched:
        size = data.draw(st.integers(1, 9))
        found, rest = found + matcher.add(detokenizer.add(rest[:size])), rest[size:]
        assert wanted.startswith(found)
    assert (found if matcher.matched else found + matcher.add("", last=True)) == wanted


def test_a_half_character_at_the_end_is_replaced():
    detokenizer = Detokenizer()
    assert detokenizer.add("a🌍".encode()[:3]) + detokenizer.add(b"", last=True) == "a\ufffd"


def test_pieces_spell_the_text(smollm):
    text = "<|im_start|>naïve 🌍 汉字 ,\n\n  1. x"
    tokens = smollm.encode(text).tokens
    assert b"".join(smollm.pieces[t] for t in tokens).decode() == text
    assert b"".join(smollm.plain_pieces[t] for t in tokens).decode() == text[12:]
    assert smollm.pieces[49199] == b""  # a logit that has no token


def sentencepiece(folder, **config):
    words = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{i:02X}>" for i in range(256))]
    model = tokenizers.models.BPE(
        {word: i for i, word in enumerate(words)}, [("▁", "a")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, len(words) + 1)


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    tokenizer = sentencepiece(tmp_path)
    assert b"".join(tokenizer.pieces[t] for t in tokenizer.encode("a aé").tokens).decode() == "a aé"


def test_bos_is_added_once_when_only_the_settings_ask_for_it(tmp_path):
    tokenizer = sentencepiece(tmp_path, add_bos_token=True, bos_token={"content": "<s>"})
    assert tokenizer.encode("a", offsets=True) == ([1, 4], "a", [0, 0])
    assert tokenizer.encode("<s>a").tokens == [1, 4]
    assert tokenizer.encode("<s>a", add_special=False).tokens == [1, 4]


def test_a_first_words_space_is_the_tokenizers_own(tmp_path, smollm):
    tokenizer = sentencepiece(tmp_path)
    assert tokenizer.decode([5, 5]) == "a a" and not smollm.pads_first_word
    detokenizer = Detokenizer(strip_space=True)
    assert [detokenizer.add(piece) for piece in (b"", b" a", b" a")] == ["", "a", " a"]


def test_a_token_that_only_the_settings_list_is_one_token(tmp_path):
    listed = {"262": {"content": "<|turn|>", "special": True}}
    tokenizer = sentencepiece(tmp_path, added_tokens_decoder=listed)
    assert tokenizer.encode("a<|turn|>").tokens == [4, 262]
    assert tokenizer.encode("a<|turn|>").tokens == (
        PreTrainedTokenizerFast.from_pretrained(tmp_path).encode("a<|turn|>")
    )
    assert tokenizer.plain_pieces[262] == b""
    with pytest.raises(StartupError, match="the id 300"):
        sentencepiece(tmp_path, added_tokens_decoder={"300": listed["262"]})


def test_a_long_text_is_measured_in_slices(smollm):
    text = "word " * 200_000
    sizes = []

    def encode(piece):
        sizes.append(len(piece))
        return smollm.encode(piece)

    assert overflow(text, encode, 20_000, counted=20_000).characters == sum(sizes) == 2 * SLICE
    assert abs(overflow(text, encode, 100, counted=10**9).tokens - 200_000) < 50
    assert overflow(" " * 10**5, encode, 10_000, counted=10_000) is None
