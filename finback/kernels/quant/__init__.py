"""Quantized weights and activations, as kernels see them."""
