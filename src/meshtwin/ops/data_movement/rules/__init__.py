"""The shapes, dtypes and shards of what is moved."""
