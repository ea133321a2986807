"""Text to tokens as the checkpoint's tokenizer says, and each token back to its bytes."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from finback.config import StartupError, read_json
from finback.config.tiktoken import KIMI_TOKEN, byte_alphabet
from finback.config.tokenizer import listed_tokens, tokenizer_json

# By a token that only their family has: the ends of turns that Kimi's and gpt-oss's configs omit.
UNLISTED_ENDS = {KIMI_TOKEN: "<|im_end|>", "<|constrain|>": "<|call|>"}


class Encoded(NamedTuple):
    tokens: list[int]
    text: str | None = None
    offsets: list[int] | None = None  # where each token begins in the text


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    text = tokenizer_json(folder)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{folder / 'tokenizer.json'} is damaged: {error}") from error
    # The library numbers added tokens in order, whatever ids the file gives them.
    for token_id, token in listed_tokens(folder).items():
        if (found := backend.token_to_id(token.content)) != token_id:
            raise StartupError(
                f"tokenizer_config.json gives {token.content!r} the id {token_id}, "
                f"but in tokenizer.json it would be {found}"
            )
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    """The checkpoint's tokenizer, with the bytes that each of the model's logits stands for."""

    def __init__(self, folder: Path, vocab: int, end_tokens: Collection[int] = ()) -> None:
        """`end_tokens` are the model's. The tokenizer's own join them."""
        self.backend = load_backend(folder)
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | self.settings
        self.named_tokens = _named_tokens(named)
        # DeepSeek asks for its BOS only here, not in tokenizer.json.
        self._bos = self._id_of("bos_token") if self.settings.get("add_bos_token") else None
        self.pieces = self._all_pieces(vocab)
        added = self.backend.get_added_tokens_decoder()
        self.added = {each.content: token for token, each in added.items() if token < vocab}
        self.special = {text for text, token in self.added.items() if added[token].special}
        unlisted = (self.added.get(end) for key, end in UNLISTED_ENDS.items() if key in self.added)
        ends = (*end_tokens, self._id_of("eos_token"), *unlisted)
        self.end_tokens = frozenset(token for token in ends if token is not None and token < vocab)
        self.plain_pieces = self.pieces_showing(())
        # A grammar needs a token for every byte.
        self.spells_bytes = any(
            kind in repr(self.backend.decoder) for kind in ("ByteLevel", "ByteFallback")
        )
        # SentencePiece puts a space before a text's first word, and takes it off again.
        decoder = self.backend.decoder
        self.pads_first_word = decoder is not None and decoder.decode(["▁a"]) == "a"

    def _id_of(self, name: str) -> int | None:
        return self.backend.token_to_id(self.named_tokens.get(name, ""))

    def _all_pieces(self, vocab: int) -> list[bytes]:
        """A model may have more logits than its tokenizer has tokens: those are empty."""
        decoder = self.backend.decoder
        byte_level = decoder is not None and "ByteLevel" in repr(decoder)
        alphabet = byte_alphabet()
        added = self.backend.get_added_tokens_decoder()

        def piece(token: int) -> bytes:
            text = self.backend.id_to_token(token) or ""
            if token in added:
                return text.encode()
            if byte_level:
                return text.translate(alphabet).encode("latin-1", errors="replace")
            return _sentencepiece_bytes(text)

        return [piece(token) for token in range(vocab)]

    def pieces_showing(self, shown: Collection[str]) -> list[bytes]:
        """Each token's bytes, which for a special token are none unless it is among `shown`."""
        pieces = self.pieces.copy()
        for text in self.special.difference(shown):
            pieces[self.added[text]] = b""
        return pieces

    def encode(self, text: str, add_special: bool = True, offsets: bool = False) -> Encoded:
        # Only the batch forms let other threads run. The fast one keeps no offsets, nor a string
        # for each token: freeing a million of those holds the GIL for 250 ms.
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=add_special)
        tokens = encoding.ids
        bos = self._bos if add_special else None
        missing = [] if bos is None or tokens[:1] == [bos] else [bos]
        starts = [0] * len(missing) + [start for start, _ in encoding.offsets] if offsets else None
        return Encoded(missing + tokens, text, starts)

    def decode(self, tokens: list[int], skip_special: bool = False) -> str:
        pieces = self.plain_pieces if skip_special else self.pieces
        text = b"".join([pieces[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_first_word else text

    def show(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {k: v for k, v in values.items() if k.endswith("_token") and isinstance(v, str)}
