"""Mixtures of experts. See docs/spec/experts.md."""
