"""New tensors. See section 6 of docs/spec/movement.md."""
