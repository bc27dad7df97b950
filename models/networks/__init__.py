"""The shipped networks, and how any network is built from a recipe."""
