"""Which tokens run in each step, and which KV pages they use. It is free of torch."""
