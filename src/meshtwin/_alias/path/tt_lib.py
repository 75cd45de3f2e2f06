"""Replaces itself with meshtwin when imported."""

from meshtwin._alias import install

install()
