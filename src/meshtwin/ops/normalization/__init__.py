"""RMSNorm, LayerNorm and softmax."""
