"""Saving and opening runs, exports and pretrained weights."""
