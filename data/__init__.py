"""Sources, WebDataset shards, and a stream of batches that no layout changes."""
