"""Scaled dot-product attention: what is refused, and how its work is cut up."""
