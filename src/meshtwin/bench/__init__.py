"""Measurements of speed, and the fused op's acceptance cases."""
