"""The arithmetic of the collectives' sums. See docs/spec/collectives.md."""
