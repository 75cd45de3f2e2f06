"""The arithmetic of the collectives' sums."""
