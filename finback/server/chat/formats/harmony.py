"""Harmony's calls, which are messages that have a recipient. gpt-oss writes them."""

import regex

from finback.server.chat.formats.base import NAME, HeadedSyntax

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
AUTHOR = f"{START}assistant"

# A header has its recipient before or after the channel. The model sometimes repeats the channel.
_AUTHOR = f"(?:{regex.escape(AUTHOR)})?"
_CHANNEL = f"{regex.escape(CHANNEL)}(?:analysis|commentary|final)"
_CONTENT_TYPE = f" ?(?:{regex.escape(CONSTRAIN)} ?)?(?:json|JSON|code)"
_REST = f"(?:{_CHANNEL}|{_CONTENT_TYPE}){{0,3}} ?{regex.escape(MESSAGE)}"
HEADER = f"{_AUTHOR}(?:{_CHANNEL}|(?:{_CHANNEL})? to=(?P<recipient>{NAME})){_REST}"


class Harmony(HeadedSyntax):
    call = f"{CHANNEL}commentary to=functions.NAME {CONSTRAIN}json{MESSAGE}ARGUMENTS{CALL}"
    between = AUTHOR
    tags = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
    trigger = CHANNEL
    opening = f"{_AUTHOR}(?:{_CHANNEL})? to="
    head = regex.compile(rf"(?:functions\.)?({NAME}){_REST}")
    closing = (regex.compile(f"{regex.escape(CALL)}|{regex.escape(END)}"),)
    bare = regex.compile(head.pattern + regex.escape(CALL))
