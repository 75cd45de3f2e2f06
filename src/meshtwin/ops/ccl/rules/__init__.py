"""What TTNN makes of a collective, and the order in which its data meets and travels."""
