"""Mixture of experts: routing, grouped GEMMs and the weighted sum."""
