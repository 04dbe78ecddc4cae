"""Train the demo's networks, and save the recording that `dashtrain demo --recorded` shows.

.venv/bin/python scripts/record_demo.py   # needs the environment that scripts/demo.py installs

Run it on a quiet machine, because the recording also shows how long each step took.
"""

import getpass
import json
import lzma
import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import msgspec
from environment import ROOT
from msgspec.structs import replace

from dashtrain.cli.demo import train_all
from dashtrain.cli.recorded_demo import RECORDING, move_to
from dashtrain.core.records import Batch, Facts, Record
from dashtrain.store.catalog import Catalog
from dashtrain.store.replay import replay

STEPS = 600
DELAY_SECONDS = 0.1
MAX_BYTES = 1_000_000
HOST = "demo"
END = 1_700_000_000  # The recording's times are moved here, so that it does not say when it was made.


def record(store: Path) -> list[Batch]:
    for name in [name for name in os.environ if name.startswith("DASHTRAIN_")]:
        del os.environ[name]
    os.environ["DASHTRAIN_OMIT"] = "all"  # This leaves out the command, git, the packages and the console.
    os.chdir(ROOT)  # A finding names its file by the path from the working folder.
    print(*train_all(store, steps=STEPS, delay=DELAY_SECONDS), sep="\n")
    catalog = Catalog([store])
    batches: list[Batch] = []
    for row in sorted(catalog.list_sessions(), key=lambda row: row.started):
        with catalog.open(row.id) as session:
            batches += replay(session)
    return batches


def anonymize(batch: Batch) -> Batch:
    """Remove the machine's names. The session's name becomes its id, because an id holds the date."""
    assert batch.origin.name
    origin = replace(batch.origin, session=batch.origin.name, host=HOST, process=1)
    return replace(batch, origin=origin, records=[anonymize_record(record) for record in batch.records])


def anonymize_record(record: Record) -> Record:
    if isinstance(record, Facts) and record.section == "software":
        software = json.loads(record.json)
        system_without_release = software["operating_system"].split()[0]
        return Facts.of("software", software | {"host": HOST, "operating_system": system_without_release})
    return record


def find_private_text(batches: list[Batch]) -> str | None:
    """Return a name or a path of this machine that the batches still hold."""
    # Packed numbers are left out, because any short text occurs among them by chance.
    text = json.dumps(msgspec.to_builtins(batches, builtin_types=[bytes]), default=lambda _: None)
    names = {socket.gethostname(), getpass.getuser(), str(ROOT), str(Path.home()), sys.prefix}
    return next(
        (name for name in names - {HOST, "/"} if re.search(rf"(?<!\w){re.escape(name)}\b", text)), None
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        batches = move_to([anonymize(batch) for batch in record(Path(folder) / "demo.db")], end=END)
    if private_text := find_private_text(batches):
        sys.exit(f"The recording holds {private_text!r}, so it was not saved. Remove that in `anonymize`.")
    compressed = lzma.compress(msgspec.msgpack.encode(batches))
    if len(compressed) > MAX_BYTES:
        sys.exit(f"The recording has {len(compressed):,} bytes, so it was not saved. Lower `STEPS`.")
    RECORDING.write_bytes(compressed)
    print(f"Saved {len(compressed):,} bytes as {RECORDING}")


if __name__ == "__main__":
    main()
