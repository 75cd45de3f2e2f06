"""How an op is declared, and what every family builds its calls from."""
