"""Routers, experts, the MoE layer and the networks, in plain PyTorch."""
