"""Experts: stacked tensors, run by one batched operation."""
