"""Everything that works on token ids: messages, scheduling, the KV pool and the runner."""
