"""Engram's settings: how n-grams are hashed, and which tokens count as the same in them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from finback.config.files import StartupError
from finback.config.settings import Settings
from finback.config.tokenizer import tokenizer_json

SEED_FACTOR = 10007  # times a layer's index, it seeds that layer's multipliers


@dataclass(frozen=True)
class EngramConfig:
    """One layer's. `kernels.engram` has the hash."""

    multipliers: tuple[int, ...]  # for a token, and for each one before it in the longest n-gram
    primes: tuple[int, ...]  # the rows of each head's part of the table, for each n in turn
    num_rows: int
    width: int  # of a row
    num_classes: int
    pad_token: int  # it stands before a sequence's start


def _primes_from(first: int) -> Iterator[int]:
    for number in count(max(first, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _multipliers(layer: int, longest: int, num_classes: int) -> tuple[int, ...]:
    """Odd, and so small that no product with a class overflows."""
    limit = (2**63 - 1) // num_classes // 2
    drawn = np.random.default_rng(SEED_FACTOR * layer).integers(0, limit, longest)
    return tuple((2 * drawn + 1).tolist())


def read_engrams(settings: Settings) -> dict[int, EngramConfig]:
    """By the index of the layer whose input each one edits."""
    layers = settings.get("engram_layer_ids", list[int])
    sizes = settings.get("engram_num_embeddings", list[int])
    if len(sizes) != len(layers) or len(set(layers)) < len(layers) or min(layers, default=0) < 0:
        raise StartupError(
            "config.json needs distinct engram_layer_ids, and engram_num_embeddings for each"
        )
    longest = settings.size("engram_max_ngram_size")
    if not 2 <= longest <= settings.size("sliding_window"):  # its tokens lie with the window
        raise StartupError("config.json needs an engram_max_ngram_size from 2 to sliding_window")
    pad_token = settings.get("engram_pad_token_id", int)
    if not 0 <= pad_token < settings.size("vocab_size"):
        raise StartupError("config.json's engram_pad_token_id is outside the vocabulary")
    num_classes = settings.size("engram_compressed_vocab_size")
    num_heads = (longest - 1) * settings.size("engram_n_heads")
    unused_primes = _primes_from(settings.size("engram_vocab_size"))
    engrams = {}
    for layer, num_rows in zip(layers, sizes, strict=True):
        primes = tuple(islice(unused_primes, num_heads))
        if sum(primes) > num_rows:
            raise StartupError(
                f"layer {layer}'s n-grams hash to {sum(primes)} rows, and config.json's "
                f"engram_num_embeddings gives it {num_rows}"
            )
        engrams[layer] = EngramConfig(
            multipliers=_multipliers(layer, longest, num_classes),
            primes=primes,
            num_rows=num_rows,
            width=settings.size("engram_head_dim"),
            num_classes=num_classes,
            pad_token=pad_token,
        )
    return engrams


def _spellings(tokenizer: Tokenizer) -> Iterator[str]:
    """Each token's text, without its case, its accents and the space around it."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character, and all those decode alike
            yield tokenizer.id_to_token(token) or text
        else:
            folded = fold.normalize_str(text)
            yield folded if folded == " " else strip.normalize_str(folded) or text


@cache
def token_classes(folder: Path, num_classes: int) -> tuple[int, ...]:
    """Each token's. No checkpoint holds them, so their number is the only check there is."""
    numbers: dict[str, int] = {}
    spellings = _spellings(Tokenizer.from_str(tokenizer_json(folder)))
    classes = tuple(numbers.setdefault(each, len(numbers)) for each in spellings)
    if len(numbers) != num_classes:
        raise StartupError(
            f"the tokenizer in {folder} has {len(numbers)} classes of tokens, and Engram was "
            f"trained with {num_classes}: use the model's own tokenizer"
        )
    return classes
