"""The blocks that models are built from."""
