"""Parquet, and the conversion of Arrow's columns that all tabular formats share."""
