"""Ops that move data between devices."""
