"""The all-reduce within a node, fused with the residual and the norm."""
