"""Process groups, and the collectives between a layer's blocks."""
