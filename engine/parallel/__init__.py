"""Sharded experts for any training loop: groups, dispatch, gradients, state. No recipe, and no DeepSpeed."""
