"""Allocating, sharding and loading a rank's weights."""
