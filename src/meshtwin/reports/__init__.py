"""What a run, or a reading of its source, tells of a user's own program: its accuracy, its memory and its names."""
