"""The APIs that callers speak, each translated onto jobs and back."""
