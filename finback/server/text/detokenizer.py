"""Tokens' bytes to text as they arrive. However they are grouped, the text is the same."""

import codecs

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back half characters."""

    def __init__(self, strip_space: bool = False) -> None:
        """`strip_space` drops the space that SentencePiece puts before the first word."""
        self._decode = Utf8Decoder("replace").decode
        self._strip_space = strip_space
        self.length = 0  # characters so far

    def add(self, data: bytes, last: bool = False) -> str:
        text = self._decode(data, last)
        if self._strip_space and text:
            self._strip_space = False
            text = text.removeprefix(" ")
        self.length += len(text)
        return text
