"""From stored samples to batches: which samples, in what order, and reading them."""
