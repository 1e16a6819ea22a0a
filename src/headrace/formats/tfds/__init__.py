"""Directories that TensorFlow Datasets has prepared, read in place and without it.

`directory` and `splits` say which records of which `shards` are meant, and `index` where those lie.
`schema` turns features.json into leaves, which `values` and `fields` read from a record.
"""
