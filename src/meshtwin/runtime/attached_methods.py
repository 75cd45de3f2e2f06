"""Gives the generated stub beside this file a place in Tensor's bases."""


class AttachedMethods:
    """To a type checker, the methods that `host/methods.py` gives Tensor at import."""

    __slots__ = ()
