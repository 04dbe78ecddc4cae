"""Checks the store's file and its file system. The store is neither changed nor created."""

import os
import secrets
import shutil
from pathlib import Path

from dashtrain.doctor.results import Result
from dashtrain.errors import StoreError
from dashtrain.store.connection import check_untouched, explaining_errors, on_network_file_system
from dashtrain.store.media.disk import MIN_FREE_BYTES
from dashtrain.store.trial import SQLITE_VERSION, Trial, try_out
from dashtrain.transport.address import locate

LOW_SPACE_BYTES = 2**30
_ANOTHER_PLACE = "Put the store on a local disk with DASHTRAIN_STORE, or send the jobs to a server."


def check_store(store: str) -> Result:
    """Say whether a job could record into this file."""
    path = locate(store)
    assert isinstance(path, Path)
    with explaining_errors(path):
        folder = next(parent for parent in (*path.parents, path) if parent.exists())
        if not folder.is_dir():
            return Result("failed", f"{folder} is a file, so it cannot hold {path}.", "Choose another store.")
        state = "is not there yet"
        if path.exists():
            version = check_untouched(path)
            state = f"is a store of format {version}" if version else "is there"
            if not os.access(path, os.W_OK):
                return Result("failed", f"{path} is read-only.", "Change its permissions, or choose another.")
        disk = shutil.disk_usage(folder)
        is_remote = on_network_file_system(folder)
    knows_space = disk.total > 0  # Some network file systems report no size.
    if knows_space and disk.free < MIN_FREE_BYTES:
        return Result(
            "failed", f"The disk of {folder} has only {disk.free / 1e6:.0f} MB free.", "Free some space."
        )

    trial = _try_out_in(folder)
    if not trial.holds_locks:
        return Result(
            "failed", f"Locks do not hold in {folder}, so two jobs could damage the store.", _ANOTHER_PLACE
        )
    if not trial.shares_commits:
        return Result("failed", f"In {folder}, one process does not see what another wrote.", _ANOTHER_PLACE)

    journal = "WAL works" if trial.uses_wal else "WAL is off"
    if is_remote:
        journal += " because it is on a network (locks between machines are not checked)"
    space = f"{disk.free / 1e9:,.1f} GB are free" if knows_space else "the free space is unknown"
    detail = (
        f"{path} {state}. Its folder is writable, locks hold, {journal}, and {space}. "
        f"SQLite is {SQLITE_VERSION}."
    )
    if not (trial.uses_wal or is_remote):
        return Result("warning", f"{detail} Without WAL, jobs and pages wait for each other.", _ANOTHER_PLACE)
    if knows_space and disk.free < LOW_SPACE_BYTES:
        return Result("warning", detail, "Free some space before a long job.")
    return Result("ok", detail)


def _try_out_in(folder: Path) -> Trial:
    # `tempfile` is not used, because on Windows it tries name after name for hours in a read-only folder.
    scratch = folder / f".dashtrain-doctor-{secrets.token_hex(4)}"
    try:
        scratch.mkdir()
    except OSError as error:
        raise StoreError(
            f"Nothing can be written in {folder}: {error.strerror}. "
            "Check its permissions, or choose another store."
        ) from error
    try:
        return try_out(scratch / "trial.db")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
