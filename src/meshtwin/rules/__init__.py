"""Pure functions from specs to refusals, output specs and plans. They see no data and no mesh.

See docs/spec/rules.md.
"""
