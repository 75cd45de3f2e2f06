"""`meshtwin check`: what some source uses of TTNN, found without running it."""
