"""Replaces itself with meshtwin when imported."""

from meshtwin._stand_in import install

install()
