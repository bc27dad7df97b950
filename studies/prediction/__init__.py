"""`pmoe predict`."""
