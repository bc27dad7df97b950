"""Paths and URLs as text: which are allowed, how they join, and what of them may be shown."""

import re
from pathlib import Path
from urllib.parse import quote

from pmoe.errors import UserError

# A list of what is allowed, as other fsspec protocols and webdataset's `pipe:` run code or write files.
SCHEMES = ("http", "https", "s3", "gs", "gcs", "az", "abfs", "abfss", "hf")


def is_remote(address: str) -> bool:
    return "://" in address


def public(address: str) -> str:
    """The address without the user, password and query, any of which may be a credential."""
    if not is_remote(address):
        return address
    # A key may hold a slash. Only hf:// has an @ of its own, before a revision.
    user = r"://[^/]*@" if address.startswith("hf://") else r"://(?:[^/]*|[^/:]*:(?!\d+/)[^@]*)@"
    return re.sub(user, "://", address, count=1).partition("?")[0]


def allowed(address: str) -> str:
    """The address, if it is a path or a URL of a supported kind."""
    if address.startswith("pipe:"):
        raise UserError("pipe: addresses run a command, which pmoe never does; give the shards' path or URL")
    if is_remote(address) and (address.partition("://")[0] not in SCHEMES or re.search(r"::\w+://", address)):
        raise UserError(f"{public(address)} cannot be read; use a path, or one of {', '.join(SCHEMES)}")
    return address


def join(folder: str, name: str) -> str:
    """Where a file named by a manifest is. The folder's credentials never go to another URL."""
    if is_remote(allowed(name)):
        return name
    if not is_remote(folder):
        return str(Path(folder).expanduser() / name)
    if name.startswith("/") or ".." in name.split("/"):
        raise UserError(
            f"the manifest in {public(folder)} names {name}, which is outside its folder; "
            "index the shards by their URLs"
        )
    base, mark, query = folder.partition("?")
    return f"{base.rstrip('/')}/{quote(name) if folder.startswith('http') else name}{mark}{query}"
