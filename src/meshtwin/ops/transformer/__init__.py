"""Attention, rotary embeddings, and the splitting and joining of heads."""
