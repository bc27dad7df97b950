"""Patch-level mixture-of-experts vision models, trained with sharded experts."""
