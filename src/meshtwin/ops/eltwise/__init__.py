"""Unary, binary and ternary ops."""
