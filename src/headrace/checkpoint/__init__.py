"""Saved states: their format, and how one is fitted to a pipeline that has changed.

A state may be restored on another number of ranks, or into a mix with other weights. Nothing here
looks inside an operator's state. It asks the operator, through `graph/interfaces.py`.
"""
