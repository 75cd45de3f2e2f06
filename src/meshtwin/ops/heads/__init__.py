"""What a decoder does around attention: embeddings, rotations, heads and caches."""
