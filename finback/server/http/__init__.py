"""The HTTP server: routes, keys, and one exchange from its body to its reply."""
