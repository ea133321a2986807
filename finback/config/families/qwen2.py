"""Qwen2 and 2.5: Llama with a bias on the query, key and value, which no setting declares."""

from finback.config.families.llama import Llama


class Qwen2(Llama):
    qkv_bias = True
