"""`write_lerobot`. Workers make the episodes' pieces, and each segment becomes a set of files."""
