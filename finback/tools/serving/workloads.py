"""The prompts that `bench_serving` sends."""

import random
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tokenizers import Tokenizer

from finback.config import StartupError
from finback.tools.records import hub_file, read_records

SHAREGPT = (
    "anon8231489123/ShareGPT_Vicuna_unfiltered",
    "ShareGPT_V3_unfiltered_cleaned_split.json",
)
MIN_TOKENS = 4
MAX_PROMPT = 1024
MAX_TOTAL = 2048


class Prompt(NamedTuple):
    content: str | list[int]
    length: int
    output: int


def _sharegpt(args: Namespace, tokenizer: Tokenizer, rng: random.Random) -> Iterator[Prompt]:
    records = read_records(args.dataset_path or hub_file(*SHAREGPT, "--dataset-path"))
    rng.shuffle(records)
    for record in records:
        if len(turns := record.get("conversations", list)[:2]) < 2:
            continue
        if not all(isinstance(turn, dict) and isinstance(turn.get("value"), str) for turn in turns):
            raise record.fault("a turn has no text in 'value'")
        length, output = (len(tokenizer.encode(turn["value"])) for turn in turns)
        output = args.sharegpt_output_len or output
        if MIN_TOKENS <= length <= MAX_PROMPT and MIN_TOKENS <= output <= MAX_TOTAL - length:
            yield Prompt(turns[0]["value"], length, output)


def _ordinary_tokens(tokenizer: Tokenizer) -> list[int]:
    return sorted(set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys())


def _random(args: Namespace, tokenizer: Tokenizer, rng: random.Random) -> Iterator[Prompt]:
    """Token ids, so that every server sees the lengths that were asked for."""
    tokens = _ordinary_tokens(tokenizer)
    while True:
        length, output = (
            rng.randint(max(int(most * args.random_range_ratio), 1), most)
            for most in (args.random_input_len, args.random_output_len)
        )
        yield Prompt(rng.choices(tokens, k=length), length, output)


def _shared_prefix(args: Namespace, tokenizer: Tokenizer, rng: random.Random) -> list[Prompt]:
    tokens = _ordinary_tokens(tokenizer)
    prompts = []
    for _ in range(args.gsp_num_groups):
        prefix = rng.choices(tokens, k=args.gsp_system_prompt_len)
        for _ in range(args.gsp_prompts_per_group):
            content = prefix + rng.choices(tokens, k=args.gsp_question_len)
            prompts.append(Prompt(content, len(content), args.gsp_output_len))
    return rng.sample(prompts, len(prompts))


def make_prompts(args: Namespace, tokenizer: Tokenizer, seed: int) -> list[Prompt]:
    rng = random.Random(seed)
    if args.dataset_name == "generated-shared-prefix":
        return _shared_prefix(args, tokenizer, rng)
    source = _sharegpt if args.dataset_name == "sharegpt" else _random
    if not (prompts := list(islice(source(args, tokenizer, rng), args.num_prompts))):
        raise StartupError(
            "no conversation in the data set has a prompt and an answer of usable length"
        )
    if len(prompts) < args.num_prompts:
        print(f"The data set has only {len(prompts)} usable conversations.")
    return prompts
