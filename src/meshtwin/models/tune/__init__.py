"""The search for a precision plan."""
