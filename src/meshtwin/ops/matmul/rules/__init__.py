"""What TTNN makes of a matmul: its blocking, its verdict, its buffers and its output spec.

See sections 2 to 5 of docs/spec/rules.md, and section 8 of docs/spec/movement.md.
"""
