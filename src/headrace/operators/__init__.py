"""The stages of a pipeline, one family to a module."""
