"""The chip's arithmetic, written once as programs over the back ends' primitives."""
