"""TTNN's `.tensorbin`: a FlatBuffer that describes a tensor, and then each distinct part's bytes."""
