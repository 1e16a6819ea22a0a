"""Operator state: what a stream needs, besides its count, to go on from the middle.

`cursor.py` explains how a stage gets its state, and how it tells the next ones.
"""
