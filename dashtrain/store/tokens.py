"""Tokens and sign-ins. Both are random and long, and only their SHA-256 is stored."""

import hashlib
import secrets
import time
from typing import Literal, NamedTuple, TypeAlias, get_args

from dashtrain.errors import ArgumentError, NotFound
from dashtrain.store.connection import Connection, transaction

Role: TypeAlias = Literal["viewer", "writer", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)  # Each may do all that those before it may.

TOKEN_PATTERN = r"dt_[0-9a-f]{8}_[0-9a-f]+"
SIGN_IN_SECONDS = 30 * 86400
MAX_SIGN_INS = 200  # With one token. The oldest ends.
MAX_TOKEN_NAME = 100


class Token(NamedTuple):
    id: str  # Its first part, which is no secret.
    name: str
    role: Role
    created: float
    revoked: float | None


_COLUMNS = ", ".join(Token._fields)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create_token(connection: Connection, name: str, role: Role) -> str:
    if len(name) > MAX_TOKEN_NAME or not name.isprintable():
        raise ArgumentError(f"A token's name must be at most {MAX_TOKEN_NAME} printable characters.")
    id = secrets.token_hex(4)
    secret = f"dt_{id}_{secrets.token_hex(24)}"
    with transaction(connection):
        connection.execute(
            "INSERT INTO _tokens VALUES (?, ?, ?, ?, NULL, ?)", (id, name, role, time.time(), _digest(secret))
        )
    return secret


def list_tokens(connection: Connection) -> list[Token]:
    return [Token(*row) for row in connection.execute(f"SELECT {_COLUMNS} FROM _tokens ORDER BY created")]


def revoke_token(connection: Connection, which: str) -> Token:
    """By its id, its name, or the token itself. Its sign-ins end with it."""
    with transaction(connection):
        known = find_token(connection, which)
        found = [
            each
            for each in list_tokens(connection)
            if not each.revoked and (which in each[:2] or each == known)
        ]
        if len(found) != 1:
            problem = (
                f"{len(found)} tokens have that name" if found else "No token in use has that id or name"
            )
            raise NotFound(f"{problem}. `dashtrain token list` shows the ids.")
        connection.execute("UPDATE _tokens SET revoked = ? WHERE id = ?", (time.time(), found[0].id))
        connection.execute("DELETE FROM _sign_ins WHERE token = ?", (found[0].id,))
    return found[0]


def find_token(connection: Connection, secret: str) -> Token | None:
    query = f"SELECT {_COLUMNS} FROM _tokens WHERE digest = ? AND revoked IS NULL"
    row = connection.execute(query, (_digest(secret),)).fetchone()
    return Token(*row) if row else None


def sign_in(connection: Connection, token: Token) -> str:
    """The value for a cookie. It is of no use as a token."""
    secret, now = secrets.token_hex(24), time.time()
    with transaction(connection):
        connection.execute(
            f"""DELETE FROM _sign_ins WHERE expires < :now OR digest IN (SELECT digest FROM _sign_ins
                WHERE token = :id ORDER BY expires DESC LIMIT -1 OFFSET {MAX_SIGN_INS - 1})""",
            {"now": now, "id": token.id},
        )
        connection.execute(
            "INSERT INTO _sign_ins VALUES (?, ?, ?)", (_digest(secret), token.id, now + SIGN_IN_SECONDS)
        )
    return secret


def sign_out(connection: Connection, secret: str) -> None:
    with transaction(connection):
        connection.execute("DELETE FROM _sign_ins WHERE digest = ?", (_digest(secret),))


def find_sign_in(connection: Connection, secret: str) -> Token | None:
    row = connection.execute(
        f"""SELECT {_COLUMNS} FROM _sign_ins s JOIN _tokens ON id = token
            WHERE s.digest = ? AND expires > ? AND revoked IS NULL""",
        (_digest(secret), time.time()),
    ).fetchone()
    return Token(*row) if row else None
