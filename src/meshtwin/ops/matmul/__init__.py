"""The ops that multiply matrices."""
