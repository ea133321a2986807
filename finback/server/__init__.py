"""The frontend: HTTP, text, and all validation."""
