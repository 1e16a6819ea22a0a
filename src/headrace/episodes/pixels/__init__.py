"""Columns of images that no format owns: scaled ones, and those made from a list of files."""
