"""Paths and URLs as text: which are allowed, how they join, and what of them may be shown."""

import re
from pathlib import Path
from urllib.parse import quote

from pmoe.errors import UserError

# A list of what is allowed, as other fsspec protocols and webdataset's `pipe:` run code or write files.
SCHEMES = ("http", "https", "s3", "gs", "gcs", "az", "abfs", "abfss", "hf")


def is_remote(address: str) -> bool:
    return "://" in address


def split(url: str) -> tuple[str, str, str]:
    """The bare URL, then its `user:password` and its query, either of which may be a credential."""
    scheme, _, rest = url.partition("://")
    # Keys are pasted with their slashes, which urlsplit would take for the path. Outside HTTP, an @ with no
    # password before it is part of the address.
    user_only = r"[^/?]*|" if scheme.lower().startswith("http") else ""
    login = re.match(rf"({user_only}[^/:?\[]*:(?!\d+[/?])[^@]*)@", rest)
    place, _, query = rest[login.end() if login else 0 :].partition("?")
    return f"{scheme}://{place}", login[1] if login else "", query


def public(address: str) -> str:
    """Fit to be shown or saved."""
    return split(address)[0] if is_remote(address) else address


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
    query = f"?{query}" if (query := split(folder)[2]) else ""
    base = folder.removesuffix(query).rstrip("/")
    return f"{base}/{quote(name) if folder.startswith('http') else name}{query}"
