"""Ops that move values about within each device's part, or into another layout, dtype or memory.

See docs/spec/movement.md.
"""
