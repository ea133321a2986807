"""How a model's conversations are written, and how its output is read."""
