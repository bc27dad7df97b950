"""A path or a URL that keeps its credentials to itself."""

import re
from typing import Any, Self
from urllib.parse import quote

# Also as `Path` leaves a URL, with one slash. A lone letter before the colon is a Windows drive.
SCHEME = r"[A-Za-z][\w+]+:/+"
# Keys are pasted with their slashes, which urlsplit would take for the path. A port is no password.
PASSWORD = r"[^/:?\[]*:(?!\d+[/?])[^@]*(?:@[^?]*)?"
# Unless what follows it is no path, but the rest of a password, and then a host.
DIGITS_FIRST = r"(?!localhost:)[^/:?.\[]+:\d+/[^?]*(?=@[\w.:-]+/)"


class Address(str):
    """As text it is the address without `user:password@` and `?query`, either of which may be a secret.

    So whatever formats, compares or saves one sees no secret. Only the code that connects reads `login`
    and `query`. Copies and pickles keep them, for worker processes.
    """

    login = query = ""

    def __new__(cls, text: str) -> Self:
        if isinstance(text, cls):
            return text
        if not (scheme := re.match(SCHEME, text)):
            return super().__new__(cls, text)
        rest = text[scheme.end() :]
        # Azure's `container@account` is part of the address.
        user = "" if scheme[0].lower().startswith(("az", "abfs")) else r"|[^/?]*"
        login = re.match(rf"({PASSWORD}|{DIGITS_FIRST}{user})@", rest)
        rest = rest[login.end() if login else 0 :]
        place, _, query = (rest.partition("#")[0] if scheme[0][0] in "hH" else rest).partition("?")
        address = super().__new__(cls, scheme[0].lower() + place)
        address.login, address.query = login[1] if login else "", query
        return address

    @property
    def scheme(self) -> str:
        """Empty for a path."""
        return self.partition(":")[0] if re.match(SCHEME, self) else ""

    @property
    def has_credentials(self) -> bool:
        return bool(self.login or self.query)

    def parent_of(self, name: str) -> "Address":
        """The folder, whether this is its address or that of the file `name` in it."""
        return self._moved(self.removesuffix(f"/{name}"))

    def child(self, name: str) -> "Address":
        """A file in this folder, which needs the same credentials."""
        return self._moved(f"{self.rstrip('/')}/{quote(name) if self.scheme.startswith('http') else name}")

    def _moved(self, place: str) -> "Address":
        moved = str.__new__(Address, place)
        moved.login, moved.query = self.login, self.query
        return moved

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        text = core_schema.str_schema(min_length=1, coerce_numbers_to_str=True)
        return core_schema.no_info_wrap_validator_function(
            lambda value, check: value if isinstance(value, cls) else cls(check(value)), text
        )


def scrubbed(value: Any) -> Any:
    """Keys as they are stored: a user's own may hold URLs too."""
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(each) for each in value]
    if not isinstance(value, str):
        return value
    # A slice is a plain string, which holds nothing more.
    return Address(value)[:] if Address(value).has_credentials else value[:]


def without_credentials(text: str) -> str:
    """For text that quotes what a user typed, or that another library wrote."""
    text = re.sub(rf"{SCHEME}(?:(?!,\s*['\"]?{SCHEME})\S)+", lambda url: Address(url[0]), text)
    # A URL that was typed without its scheme.
    text = re.sub(r"(?<![^\s='\"])[\w.%+-]+:[^\s/@]+@(?=[\w.-]+[/:])", "", text)
    return re.sub(r"\?[\w-]+=[^\s'\"]+", "", text)
