"""Replaces itself with meshtwin's signposts when imported."""

from meshtwin._stand_in import install

install()
