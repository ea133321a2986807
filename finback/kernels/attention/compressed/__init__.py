"""DeepSeek-V4's attention, to a window and to compressed rows. `layers.compressed` has the idea."""
