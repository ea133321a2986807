"""The decoder that every family is an instance of, and what it costs a rank."""
