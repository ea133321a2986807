"""Text to tokens as `tokenizer.json` says, and each token back to its bytes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from finback.config import StartupError, read_json, read_text

USUAL_CHARACTERS = 6  # more than a token of ordinary text has
CUT_TOKENS = 256  # that a cut in the middle of a word may add


class Encoded(NamedTuple):
    tokens: list[int]
    text: str | None = None
    offsets: list[int] | None = None  # where each token begins in the text


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {0x100 + i: byte for i, byte in enumerate(b for b in range(256) if b not in printable)}


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    text = read_text(path := folder / "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is damaged: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    def __init__(self, folder: Path, vocab: int) -> None:
        self._backend = load_backend(folder)
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | self.settings
        self.named_tokens = _named_tokens(named)
        self.eos, bos = (self._id_of(name) for name in ("eos_token", "bos_token"))
        # DeepSeek asks for its BOS only here, not in tokenizer.json.
        self._bos = bos if self.settings.get("add_bos_token") else None
        self.pieces = self._all_pieces(vocab)
        added = self._backend.get_added_tokens_decoder()
        self.added = {each.content: token for token, each in added.items() if token < vocab}
        self.plain_pieces = self.pieces.copy()  # with the special tokens left out
        for token in self.added.values():
            if added[token].special:
                self.plain_pieces[token] = b""
        # A grammar needs a token for every byte.
        self.spells_bytes = any(
            kind in repr(self._backend.decoder) for kind in ("ByteLevel", "ByteFallback")
        )

    def _id_of(self, name: str) -> int | None:
        return self._backend.token_to_id(self.named_tokens.get(name, ""))

    def _all_pieces(self, vocab: int) -> list[bytes]:
        """A model may have more logits than its tokenizer has tokens: those are empty."""
        decoder = self._backend.decoder
        byte_level = decoder is not None and "ByteLevel" in repr(decoder)
        alphabet, added = _byte_alphabet(), self._backend.get_added_tokens_decoder()

        def piece(token: int) -> bytes:
            text = self._backend.id_to_token(token) or ""
            if token in added:
                return text.encode()
            if byte_level:
                return text.translate(alphabet).encode("latin-1", errors="replace")
            return _sentencepiece_bytes(text)

        return [piece(token) for token in range(vocab)]

    def encode(self, text: str, add_special: bool = True, offsets: bool = False) -> Encoded:
        """A rendered chat already holds its special tokens."""
        # Only the batch form lets other threads run.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special)
        tokens, bos = encoding.ids, self._bos if add_special else None
        missing = [] if bos is None or tokens[:1] == [bos] else [bos]
        starts = [0] * len(missing) + [start for start, _ in encoding.offsets] if offsets else None
        return Encoded(missing + tokens, text, starts)

    def encode_within(self, text: str, most: int, **how: bool) -> Encoded:
        """All of the text, or else a beginning of it that has more than `most` tokens.

        The work grows with `most` and not with a hopelessly long text.
        """
        length = USUAL_CHARACTERS * (most + CUT_TOKENS)
        while len((found := self.encode(text[:length], **how)).tokens) <= most + CUT_TOKENS:
            if length >= len(text):
                break
            length *= 2
        return found

    def show(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {k: v for k, v in values.items() if k.endswith("_token") and isinstance(v, str)}
