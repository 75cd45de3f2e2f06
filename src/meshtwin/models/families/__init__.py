"""Whole decoders: which models are known, and how each becomes layers on a mesh."""
