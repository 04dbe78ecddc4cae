"""Where a store is: a file, or a server with what it takes to be let in."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from dashtrain.errors import ArgumentError, warn
from dashtrain.settings import StorePath, is_address, store_path

_LIKE_AN_ADDRESS = re.compile(r"https?:|[\w.-]{2,}:[0-9]{2,5}(/|$)")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Address:
    url: str  # With no slash at its end.
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: str | None = None

    def __str__(self) -> str:
        return self.url


Place: TypeAlias = Path | Address


def locate(
    store: StorePath | None,
    token: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: StorePath | None = None,
) -> Place:
    """Arguments win over the environment. No error repeats a token or a header's value."""
    store = os.environ.get("DASHTRAIN_STORE") or None if store is None else store
    if not is_address(store):
        if not (path := store_path(store)).exists() and _LIKE_AN_ADDRESS.match(str(store)):
            warn(
                f"the store {store} is taken for a file. A server's address starts with http:// or https://."
            )
        return path
    token = os.environ.get("DASHTRAIN_TOKEN") if token is None else token
    if token is not None and not (isinstance(token, str) and _HEADER_VALUE.fullmatch(token := token.strip())):
        raise ArgumentError("token must be the text that `dashtrain token create` printed.")
    ca_file = ca_file or os.environ.get("DASHTRAIN_CA_FILE") or None
    if ca_file is not None and not (isinstance(ca_file, str | os.PathLike) and Path(ca_file).is_file()):
        raise ArgumentError(f"ca_file must be a file of PEM certificates, and {ca_file!r} is no file.")
    return Address(
        _url(str(store)),
        token or None,
        _headers(os.environ.get("DASHTRAIN_HEADERS", "") if headers is None else headers),
        None if ca_file is None else str(Path(ca_file).resolve()),
    )


def _url(text: str) -> str:
    try:
        parts = urlsplit(text.strip())
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        is_plain = False
    if not is_plain or "@" in parts.netloc or not text.isprintable():
        raise ArgumentError(
            "A server's address must look like https://host:port/prefix, with no password and no query. "
            "Give a token in token= or DASHTRAIN_TOKEN."
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


def _headers(given: Any) -> dict[str, str]:
    """From a mapping, or from text such as `X-Team=vision,X-Key=abc`."""
    if isinstance(given, str):
        pairs = (
            re.split(r"\s*[=:]\s*", part.strip(), maxsplit=1) for part in given.split(",") if part.strip()
        )
        given = {pair[0]: pair[1] if len(pair) > 1 else None for pair in pairs}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str)
        and isinstance(value, str)
        and _HEADER_NAME.fullmatch(name)
        and _HEADER_VALUE.fullmatch(value)
        for name, value in given.items()
    ):
        raise ArgumentError(
            "headers must map names to ASCII text, as in {'X-Team': 'vision'} or X-Team=vision."
        )
    return {name: value.strip() for name, value in given.items()}
