"""One operation per file: its Triton kernel, the launcher, and a plain torch reference."""
