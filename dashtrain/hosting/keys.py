"""The tokens and sign-ins of a server. They live in its first store."""

from collections.abc import Callable
from pathlib import Path

from dashtrain.errors import StoreMissing
from dashtrain.store import tokens
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import Connection, editing, reading
from dashtrain.store.tokens import Token


class Keys:
    """Each question goes to the store, so a token that is revoked stops working at once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._accepted: dict[Path, int] = {}

    def by_token(self, secret: str) -> Token | None:
        return self._find(tokens.find_token, secret)

    def by_cookie(self, secret: str) -> Token | None:
        return self._find(tokens.find_sign_in, secret)

    def sign_in(self, token: Token) -> str:
        with editing(self._catalog.first) as connection:
            return tokens.sign_in(connection, token)

    def sign_out(self, secret: str) -> None:
        with editing(self._catalog.first) as connection:
            tokens.sign_out(connection, secret)

    def first_token(self) -> str | None:
        """An admin's, if there has never been one."""
        with editing(self._catalog.first) as connection:
            if any(each.role == "admin" for each in tokens.list_tokens(connection)):
                return None
            return tokens.create_token(connection, "first admin", "admin")

    def _find(self, find: Callable[[Connection, str], Token | None], secret: str) -> Token | None:
        try:
            with reading(self._catalog.first, self._accepted) as connection:
                return find(connection, secret)
        except StoreMissing:
            return None
