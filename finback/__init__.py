"""finback: an OpenAI-compatible serving engine for DeepSeek and Llama."""

__version__ = "0.1.0"
