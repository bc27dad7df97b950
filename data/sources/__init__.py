"""Readers of data sets as they are released, one a file. Each gives a `Source`."""
