"""Replaces itself with meshtwin's signposts when imported."""

from meshtwin._alias import install

install()
