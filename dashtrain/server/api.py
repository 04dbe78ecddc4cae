"""The routes under `/api/v1`, which receive batches from jobs and serve the tables of `Reader`."""

import base64
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
from flask import Blueprint, Response, request

from dashtrain.core.names import MAX_NAME_LENGTH, escape_for_sqlite
from dashtrain.core.numerals import parse_integer
from dashtrain.core.records import MAX_NOTE, MAX_STEP, MAX_TAG, MAX_TAGS, Labels
from dashtrain.diagnosis.choices import parse_choices
from dashtrain.errors import ArgumentError, NotFound, StoreMissing
from dashtrain.query.tables import columns as tables
from dashtrain.query.tables.from_stores import RECORDS, START, Position, Question, Stores
from dashtrain.server.auth.roles import needs, visitor
from dashtrain.server.ingest import Ingest
from dashtrain.server.intake import Intake
from dashtrain.server.responses import as_json
from dashtrain.settings import Settings
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import editing, reading
from dashtrain.store.maintenance import delete_session
from dashtrain.store.sessions.labels import Description, change_description
from dashtrain.store.sessions.read import SessionRow, read_progress
from dashtrain.transport import wire

DEFAULT_PAGE_ROWS = 20_000
MAX_PAGE_ROWS = 100_000


def api_routes(catalog: Catalog, settings: Settings, ingest: Ingest, skipped: Mapping[str, int]) -> Blueprint:
    """Return the blueprint of the API. `skipped` counts the DL4J records that were skipped, by Java class."""
    routes = Blueprint("api", __name__, url_prefix=wire.API)
    stores = Stores(catalog)
    intake = Intake(ingest, settings)

    @routes.get("")
    @needs("viewer")
    def describe_server() -> Response:
        user = visitor()
        return as_json(
            {
                "version": version("dashtrain"),
                "role": None if user is None else user.role,
                "read_only": settings.read_only,
                "skipped_dl4j_records": dict(skipped),
            }
        )

    @routes.get("/batches")
    @needs("writer")
    def confirm_write_access() -> Response:
        return as_json(wire.Receipt(sequence=-1, time=time.time(), takes_media=settings.max_media_mb > 0))

    @routes.post("/batches")
    @needs("writer")
    def receive_batch() -> Response:
        request.max_content_length = settings.max_batch_mb * 2**20
        return as_json(intake.receive(request.get_data(cache=False)))

    @routes.get("/progress")
    @needs("writer")
    def read_worker_progress() -> Response:
        start_step = _parse_integer("start_step")
        in_lockstep = bool(_parse_integer("lockstep"))
        progress = None
        with suppress(StoreMissing), reading(catalog.first) as connection:
            session = request.args.get("session", "")
            worker = request.args.get("worker", "")
            progress = read_progress(connection, session, worker, start_step, in_lockstep=in_lockstep)
        return as_json({"progress": progress})

    @routes.patch("/session")
    @needs("writer")
    def edit_session() -> Response:
        edit = _parse_edit(request.get_data())
        row, path = find_requested_session()
        with editing(path, create=False) as connection:
            change_description(connection, row.id, edit.apply_to)
        return as_json({})

    @routes.delete("/session")
    @needs("admin")
    def remove_session() -> Response:
        row, path = find_requested_session()
        if row.status == "running":
            raise ArgumentError("This session is still running. End its job first.")
        with editing(path, create=False) as connection:
            delete_session(connection, row.id)
        return as_json({})

    @routes.get("/media_bytes")
    @needs("viewer")
    def read_media_bytes() -> Response:
        # Inside JSON, a browser never takes logged HTML or SVG for a page of this server.
        return as_json({"base64": stores.read_media_bytes(_parse_question())})

    @routes.get("/<name>")
    @needs("viewer")
    def read_table(name: str) -> Response:
        if name in RECORDS:
            return as_json(stores.record(name, _parse_question()))
        if name not in tables.COLUMNS:
            raise NotFound(f"There is no such table. Pick one of {', '.join([*tables.COLUMNS, *RECORDS])}.")
        return as_json(_read_page(stores, name))

    def find_requested_session() -> tuple[SessionRow, Path]:
        with catalog.open(stores.find(request.args.get("session"))) as session:
            return session.row, session.path

    return routes


class _SessionEdit(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request that edits a session. A field that is None stays as it is."""

    name: str | None = None
    note: str | None = None
    tags: list[str] | None = None

    def apply_to(self, stored: Description) -> Description:
        name = stored.name if self.name is None else escape_for_sqlite(self.name.strip())
        note = stored.note if self.note is None else self.note
        tags = stored.tags
        if self.tags is not None:
            tags = list(dict.fromkeys(tag.strip() for tag in self.tags if tag.strip()))
        return Description(name, note, tags)


def _parse_edit(body: bytes) -> _SessionEdit:
    problem = ArgumentError(
        f"Send JSON with a name of 1 to {MAX_NAME_LENGTH} characters, a note of up to {MAX_NOTE:,}, or up to "
        f"{MAX_TAGS} tags of up to {MAX_TAG}."
    )
    try:
        edit = msgspec.json.decode(body, type=_SessionEdit)
        msgspec.convert({"note": edit.note or "", "tags": edit.tags or []}, Labels)  # This checks the sizes.
    except (msgspec.DecodeError, UnicodeError) as error:
        raise problem from error
    if edit.name is not None and (not edit.name.strip() or len(edit.name) > MAX_NAME_LENGTH):
        raise problem
    return edit


def _parse_integer(name: str, lowest: int = 0, highest: int = MAX_STEP) -> int | None:
    """Return a query parameter as an integer, or None if the request does not have it."""
    if name not in request.args:
        return None
    return parse_integer(request.args[name], name, lowest, highest)


def _parse_question() -> Question:
    worker_index = _parse_integer("index")
    return Question(
        request.args.get("session"),
        request.args.get("worker") if worker_index is None else worker_index,
        _parse_integer("attempt"),
        request.args.get("name"),
        request.args.get("kind"),
        _parse_integer("step"),
        parse_choices(request.args.get("rules")),
        digest=request.args.get("digest"),
        other=request.args.get("other"),
    )


def _read_page(stores: Stores, table: str) -> dict[str, object]:
    """Return one page of a table, with the cursor for the next page, or None if this is the last page.

    A table is read in parts that cannot be divided. The first part is always taken, even if it is too long.
    """
    max_rows = _parse_integer("limit", 1, MAX_PAGE_ROWS)
    if max_rows is None:
        max_rows = DEFAULT_PAGE_ROWS
    position = _decode_cursor(request.args.get("cursor"))
    page_parts = []
    row_count = 0
    next_cursor = None
    with closing(stores.parts(table, _parse_question(), position, max_rows)) as parts:
        for part, position_after_part in parts:
            if row_count > 0 and row_count + tables.length(part) > max_rows:
                next_cursor = _encode_cursor(position)
                break
            page_parts.append(part)
            row_count += tables.length(part)
            position = position_after_part
    return {"columns": tables.as_json(tables.joined(table, page_parts)), "next": next_cursor}


def _encode_cursor(position: Position) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def _decode_cursor(cursor: str | None) -> Position:
    if not cursor:
        return START
    problem = ArgumentError("cursor must be the `next` of the page before.")
    try:
        # A cursor has no padding, and the decoder ignores padding that it does not need.
        position = msgspec.json.decode(base64.urlsafe_b64decode(f"{cursor}==="), type=Position)
    except (ValueError, msgspec.DecodeError) as error:
        raise problem from error
    _, step = position
    if not 0 <= step <= MAX_STEP + 1:
        raise problem
    return position
