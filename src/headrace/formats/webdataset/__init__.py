"""WebDataset shards: tar files in which the adjacent members with one name are a sample."""
