"""Writes to KV caches, plain and paged."""
