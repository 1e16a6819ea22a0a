"""What Headrace knows of frameworks and trainers. The loader below knows none of them.

`pytorch/` has `hr.DataLoader` and torch's placements. Each other module serves the library of its
name, and imports it only where that is loaded already, or is asked for.
"""
