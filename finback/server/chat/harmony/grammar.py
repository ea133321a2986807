"""The grammar of one turn in Harmony: messages, of which the last is the answer or a call."""

from finback.server.chat.formats.harmony import AUTHOR, CHANNEL, CONSTRAIN, END, MESSAGE, START
from finback.server.chat.grammar import GrammarWriter

MARKUP = (START, CHANNEL, CONSTRAIN, MESSAGE, END)


class ChannelGrammarWriter(GrammarWriter):
    """A call's closing tag is an end token, so a turn has at most one call."""

    def _free(self) -> str:
        text = self._lark.text(without=MARKUP)
        header = self._header("analysis", "commentary", "final")
        turn = f"({header} {self._body()})* ({header} {text} | {self._call()})"
        return turn if self._start == "optional" else f"{text} | {self._body()} {turn}"

    def _bound(self, answer: str | None) -> str:
        last = [f"{self._header('final')} {answer}"] if answer else []
        if self._callable:
            last.append(self._call())
        turn = f"({self._header('analysis')} {self._body()})* ({' | '.join(last)})"
        if self._start == "answer":  # the caller began the final message
            return answer or f"{self._lark.literal(END + AUTHOR)} {turn}"
        return turn if self._start == "optional" else f"{self._body()} {turn}"

    def _body(self) -> str:
        """Of a message that another follows."""
        lark = self._lark
        return lark.rule(f"{lark.text_up_to(END, without=MARKUP)} {lark.literal(AUTHOR)}")

    def _channel(self, *names: str) -> str:
        either = " | ".join(map(self._lark.literal, names))
        return f"{self._lark.literal(CHANNEL)} ({either})"

    def _header(self, *channels: str) -> str:
        return self._lark.rule(f"{self._channel(*channels)} {self._header_end()}")

    def _header_end(self) -> str:
        literal = self._lark.literal
        return self._lark.rule(f'(" "? ({literal(CONSTRAIN)})? "json")? {literal(MESSAGE)}')

    def _call(self) -> str:
        """The model writes the recipient after the channel, and its template before."""
        channel = self._channel("commentary", "analysis")
        calls = []
        for tool, arguments in self._callable:
            recipient = f'" " {self._lark.literal(f"to=functions.{tool.name}")}'
            header = f"({channel} {recipient} | {recipient} {channel}) {self._header_end()}"
            calls.append(f"{header} {arguments}")
        return self._lark.rule(" | ".join(calls))
