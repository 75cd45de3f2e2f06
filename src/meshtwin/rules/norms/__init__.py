"""What the norms accept, how their rows are shared among cores, and what they need of L1."""
