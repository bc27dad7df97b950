"""Writing, indexing, verifying and fetching WebDataset shards."""
