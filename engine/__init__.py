"""Sharding for any loop, and the trainer that is built on it."""
