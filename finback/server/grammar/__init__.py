"""Grammars for structured output: building them, and trying them before use."""
