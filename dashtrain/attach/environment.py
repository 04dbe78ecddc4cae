"""What the command `dashtrain run` tells the processes of its job, and what they tell it back."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SETTINGS_VARIABLE = "DASHTRAIN_RUN"
PROCESS_VARIABLE = "DASHTRAIN_RUN_PROCESS"  # The id of the process that the command has become.
REPORTER_VARIABLE = "DASHTRAIN_RUN_REPORTER"  # The id of the process that prints the verdict at its end.
SITE_FOLDER = Path(__file__).parent / "site"
NOTHING_RECORDED = (
    "dashtrain: nothing was recorded, because the program has not trained a PyTorch or Keras model, and has "
    "not logged to TensorBoard or wandb."
)
_PRIVATE_FILE_MODE = 0o600


class RunSettings(NamedTuple):
    """The options of the command."""

    python: str  # The interpreter that has the command.
    list_prefix: str  # The path of a `SessionList`, without the id of its reporter.
    name: str | None
    stats: dict[str, Any]  # Arguments of `StatsConfig`.

    @classmethod
    def read(cls) -> "RunSettings | None":
        """Return the settings of this process, or None if `dashtrain run` has not started it."""
        text = os.environ.get(SETTINGS_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def as_variables(self) -> dict[str, str]:
        """Return the environment variables under which a Python process records with these settings."""
        folders = [str(SITE_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {SETTINGS_VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": os.pathsep.join(folders)}


class ListedSession(NamedTuple):
    store: str
    id: str
    name: str | None


class SessionList(NamedTuple):
    """A file to which each process of a job adds the sessions that it opens."""

    path: str

    @classmethod
    def of(cls, settings: RunSettings, reporter: str) -> "SessionList":
        return cls(f"{settings.list_prefix}-{reporter}")

    def add(self, session: ListedSession) -> None:
        """Append one line. A process on another machine may lack the folder, and then adds nothing."""
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, _PRIVATE_FILE_MODE)
            with os.fdopen(descriptor, "w", encoding="ascii") as file:
                file.write(json.dumps(session) + "\n")

    def read(self) -> list[ListedSession]:
        """Return each session once, in the order in which they opened."""
        path = Path(self.path)
        if not path.exists():
            return []
        lines = path.read_text(encoding="ascii").splitlines()
        sessions: dict[tuple[str, str], ListedSession] = {}
        for line in lines:
            session = ListedSession(*json.loads(line))
            earlier = sessions.get((session.store, session.id))
            if earlier is None or earlier.name is None:  # Only one rank may have named the session.
                sessions[session.store, session.id] = session
        return list(sessions.values())

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)


def name_program() -> str | None:
    """Return what this process runs: `train` for `train.py`, and `tool.fit` for `-m tool.fit`."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is not None and spec.name not in ("__main__", "__mp_main__"):
        return str(spec.name).removesuffix(".__main__")
    script = Path(sys.argv[0] if sys.argv else "").stem
    return script if script.strip() and not script.startswith("-") else None
