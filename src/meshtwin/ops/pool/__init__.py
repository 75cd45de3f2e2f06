"""Pools and upsampling."""
