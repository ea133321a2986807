"""Tokenising, templates and streamed text."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from finback.config import Options, model_folder
from finback.server.chat.template import ChatTemplate
from finback.server.errors import ApiError
from finback.server.schemas import ChatRequest
from finback.server.text.detokenizer import TextStream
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
    stream, rest, found = TextStream(stops), text.encode(), ""
    while rest and not stream.matched:
        size = data.draw(st.integers(1, 9))
        found, rest = found + stream.add(rest[:size]), rest[size:]
        assert wanted.startswith(found)
    assert (found if stream.matched else found + stream.add(b"", last=True)) == wanted


def test_a_half_character_at_the_end_is_replaced():
    stream = TextStream()
    assert stream.add("a🌍".encode()[:3]) + stream.add(b"", last=True) == "a\ufffd"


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
    backend.add_special_tokens(["<s>", "</s>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, len(words))


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    tokenizer = sentencepiece(tmp_path)
    assert b"".join(tokenizer.pieces[t] for t in tokenizer.encode("a aé").tokens).decode() == "a aé"


def test_bos_is_added_once_when_only_the_settings_ask_for_it(tmp_path):
    tokenizer = sentencepiece(tmp_path, add_bos_token=True, bos_token={"content": "<s>"})
    assert tokenizer.encode("a", offsets=True) == ([1, 4], "a", [0, 0])
    assert tokenizer.encode("<s>a").tokens == [1, 4]
    assert tokenizer.encode("<s>a", add_special=False).tokens == [1, 4]


def test_template_renders_as_in_transformers(smollm):
    folder, chat = model_folder(SMOLLM), [{"role": "user", "content": "Hi <b>"}]
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    wanted = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(folder, smollm, Options("")).render(ChatRequest(messages=chat)) == wanted


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__[1] }}", "{{ messages.append(1) }}", ""]
)
def test_a_template_that_is_unsafe_or_absent_is_the_callers_error(tmp_path, source):
    template = ChatTemplate(tmp_path, sentencepiece(tmp_path, chat_template=source), Options(""))
    with pytest.raises(ApiError, match="template"):
        template.render(ChatRequest(messages=[{"role": "user", "content": "a"}]))
