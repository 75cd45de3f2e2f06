"""Errors and warnings, sorted by who must act."""


class Refusal(RuntimeError):
    """A call that TTNN refuses, or that would corrupt memory or hang on hardware. The caller must change it."""


class HazardWarning(UserWarning):
    """A call that has a well-defined result here, but can race or mislead on hardware."""


class UnverifiedWarning(UserWarning):
    """A call whose bits no recording or rule fixes. It ran, and the message says how far it may be off."""
