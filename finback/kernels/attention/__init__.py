"""Paged attention: the plans that the host makes, and the kernels that follow them."""
