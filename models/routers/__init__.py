"""Routers: one file each, named in `config.ROUTERS`."""
