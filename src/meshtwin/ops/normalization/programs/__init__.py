"""The arithmetic of the norms and of softmax."""
