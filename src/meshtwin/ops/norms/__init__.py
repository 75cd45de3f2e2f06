"""RMSNorm and LayerNorm over the last dim."""
