"""Bringing one rank up."""
