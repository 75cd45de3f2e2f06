"""What attention, rotations and heads refuse, and how their work is cut up."""
