"""What TTNN makes of a collective, and the order in which its data meets and travels.

See docs/spec/collectives.md, and sections 6 and 8 of docs/spec/rules.md.
"""
