"""The chat encodings of DeepSeek-V3.2 and later, which are published with no template."""
