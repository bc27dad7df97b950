"""Strong and weak scaling, measured and projected."""
