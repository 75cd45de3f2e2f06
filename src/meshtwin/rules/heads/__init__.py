"""Verdicts and output specs of embeddings, rotations, heads and caches."""
