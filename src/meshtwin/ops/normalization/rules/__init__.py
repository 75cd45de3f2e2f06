"""What the norms and softmax accept, how their rows are shared among cores, and what they need of L1."""
