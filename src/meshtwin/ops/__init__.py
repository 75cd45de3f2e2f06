"""TTNN's functions. Each one checks, works out its output spec, allocates or takes the destination, and runs."""
