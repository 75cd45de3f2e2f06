"""Looking up the rows of a table. See section 5 of docs/spec/heads.md."""
