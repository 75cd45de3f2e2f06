"""Looking up the rows of a table."""
