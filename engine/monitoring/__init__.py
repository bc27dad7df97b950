"""Loggers, throughput and profiling."""
