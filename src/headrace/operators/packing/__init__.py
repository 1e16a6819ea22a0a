"""`pack` and `bucket`, which group sequences by their lengths."""
