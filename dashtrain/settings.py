"""The dashboard's settings, each declared once. The command line's flags are made from them."""

import os
import warnings
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

from dashtrain.errors import ArgumentError, DashtrainWarning
from dashtrain.rules import parse_choices

StorePath: TypeAlias = str | os.PathLike[str]


def store_path(store: StorePath | None) -> Path:
    """The absolute path of a store: the argument, else `DASHTRAIN_STORE`, else `./dashtrain.db`."""
    if store is None:
        store = os.environ.get("DASHTRAIN_STORE") or "dashtrain.db"
    if not isinstance(store, str | os.PathLike) or not os.fspath(store) or "\0" in os.fspath(store):
        raise ArgumentError(f"store must be the path of a file, such as 'runs.db', not {store!r}.")
    if os.fspath(store).startswith(("http://", "https://")):
        raise ArgumentError("This version of dashtrain cannot use a server as its store. Give a file path.")
    return Path(store).expanduser().resolve()


def _setting(default: Any, help: str, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How the dashboard is served and drawn."""

    host: str = _setting("127.0.0.1", "Address to listen on.")
    port: int = _setting(8050, "Port to listen on; 0 picks a free one.", 0, 65535)
    max_chart_points: int = _setting(512, "Buckets per curve; each keeps its two extremes.", 10, 100_000)
    poll_seconds: float = _setting(1.0, "How often a page asks for news.", 0.1, 3600)
    system_window_seconds: int = _setting(300, "History that the system page shows at first.", 1, 10**9)
    rules: str = _setting("", "Rules to mute or thresholds to change, such as dead_units=off,saturation=0.9.")

    def __post_init__(self) -> None:
        parse_choices(self.rules)
        for setting in fields(self):
            if setting.name == "rules":
                continue
            value, least, most = getattr(self, setting.name), *map(setting.metadata.get, ("least", "most"))
            kind: Any = setting.type
            try:
                parsed = kind(value)
                valid = isinstance(value, str) and value if least is None else least <= parsed <= most
            except (TypeError, ValueError, OverflowError):
                valid = False
            if not valid:
                wanted = "a name or an address" if least is None else f"a number from {least} to {most}"
                problem = f"{setting.name} must be {wanted}, not {value!r}."
                if setting.name != "max_chart_points":
                    raise ArgumentError(problem)
                # DL4J falls back here, and start-up scripts written for it rely on that.
                warnings.warn(f"{problem} Using {setting.default}.", DashtrainWarning, stacklevel=3)
                parsed = setting.default
            object.__setattr__(self, setting.name, parsed)
