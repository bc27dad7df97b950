"""Recipes: their keys, and what follows from them. Imports no torch, so mistakes are reported at once."""
