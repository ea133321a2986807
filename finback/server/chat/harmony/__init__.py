"""Harmony, in which gpt-oss writes its reasoning, text and calls as messages on channels."""
