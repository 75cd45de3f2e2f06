"""Sums, extremes, ranks, running sums and the choice of a token."""
