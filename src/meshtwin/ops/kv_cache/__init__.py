"""Writes to KV caches, plain and paged. See section 4 of docs/spec/heads.md."""
