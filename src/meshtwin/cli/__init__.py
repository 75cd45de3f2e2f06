"""The `meshtwin` command: one module per subcommand, each with a function named `command`."""
