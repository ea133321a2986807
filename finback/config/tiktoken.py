"""Kimi's vocabulary, `tiktoken.model`, as the sections of a tokenizer.json that gives the same ids.

Each line has a token's bytes in base64 and its rank, which is both its id and its merge priority.
"""

from base64 import b64decode
from collections.abc import Collection
from pathlib import Path
from typing import Any

from finback.config.files import StartupError, read_text

FILE = "tiktoken.model"
KIMI_TOKEN = "<|im_middle|>"  # no other family has it
SPECIAL_IDS = 256  # that follow the ranks

# How Kimi splits a text before merging. The checkpoint has this only as Python code.
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}",
        f"{_LEAD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and these others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {0x100 + i: byte for i, byte in enumerate(b for b in range(256) if b not in printable)}


def read_ranks(path: Path) -> dict[str, int]:
    """By each token's spelling in byte-level BPE."""
    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[b64decode(token, validate=True).decode("latin-1").translate(letters)] = int(rank)
        except ValueError:
            raise StartupError(f"{path}: line {number} is not base64 and a rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise StartupError(f"{path} is damaged: a rank is missing or repeated")
    if not all(chr(letters.get(byte, byte)) in ranks for byte in range(256)):
        raise StartupError(f"{path} is damaged: a byte has no token")
    return ranks


def special_ids(path: Path, ranks: dict[str, int], listed: Collection[int]) -> range:
    """Kimi's settings name the first of them, so a file that was cut short shows here."""
    if min(listed) != len(ranks):
        raise StartupError(
            f"{path} has {len(ranks)} tokens, but tokenizer_config.json goes on from {min(listed)}"
        )
    return range(len(ranks), len(ranks) + SPECIAL_IDS)


def sections(ranks: dict[str, int]) -> dict[str, Any]:
    """tiktoken joins any two neighbours that spell a token, so each way to cut one is a merge."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    split = {"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": False}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        # With `ignore_merges`, a piece that is whole in the vocabulary is taken as it is.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
    }
