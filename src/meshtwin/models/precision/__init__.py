"""Presets and precision plans, and what they cost."""
