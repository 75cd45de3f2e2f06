"""Whether a model fits a machine and how fast it would run there, from its config alone."""
