"""Cuts a graph of objects into records and blobs.

`recorder.py` decides how each record is made, `picklers.py` writes its bytes, and both note what
they meet in a `Recording`.
"""
