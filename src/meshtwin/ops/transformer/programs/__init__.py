"""The arithmetic of attention, rotations and heads."""
