"""The collectives, which move data between devices."""
