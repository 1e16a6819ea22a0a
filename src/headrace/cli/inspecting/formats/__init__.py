"""A `describe_*` function for each format, which fills in the `Summary` of a dataset."""
