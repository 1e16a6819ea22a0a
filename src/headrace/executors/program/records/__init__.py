"""Cuts a graph of objects into records and blobs, and notices which have changed."""
