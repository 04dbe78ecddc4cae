"""See what happens inside a neural network while it trains.

Example:
    session = dashtrain.watch(model, optimizer)
    session.log(loss=loss)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dashtrain.core.findings import Finding
    from dashtrain.dashboard.app import create_app
    from dashtrain.dashboard.notebook import show
    from dashtrain.diagnosis.rule import Rule
    from dashtrain.diagnosis.window import Window
    from dashtrain.errors import DashtrainError
    from dashtrain.media.audio import Audio
    from dashtrain.media.histogram import Histogram
    from dashtrain.media.image import Image
    from dashtrain.media.table import Table
    from dashtrain.media.text import Text
    from dashtrain.media.video import Video
    from dashtrain.reader import Reader, read
    from dashtrain.recording.config import StatsConfig, TensorConfig
    from dashtrain.recording.timing.worker_timer import WorkerTimer
    from dashtrain.recording.worker_stats import WorkerStats
    from dashtrain.session import Session, init, watch
    from dashtrain.settings import Settings

__all__ = [
    "Audio",
    "DashtrainError",
    "Finding",
    "Histogram",
    "Image",
    "Reader",
    "Rule",
    "Session",
    "Settings",
    "StatsConfig",
    "Table",
    "TensorConfig",
    "Text",
    "Video",
    "Window",
    "WorkerStats",
    "WorkerTimer",
    "create_app",
    "init",
    "read",
    "show",
    "watch",
]

_MODULE_BY_NAME = {
    "Audio": "media.audio",
    "DashtrainError": "errors",
    "Finding": "core.findings",
    "Histogram": "media.histogram",
    "Image": "media.image",
    "Reader": "reader",
    "Rule": "diagnosis.rule",
    "Session": "session",
    "Settings": "settings",
    "StatsConfig": "recording.config",
    "Table": "media.table",
    "TensorConfig": "recording.config",
    "Text": "media.text",
    "Video": "media.video",
    "Window": "diagnosis.window",
    "WorkerStats": "recording.worker_stats",
    "WorkerTimer": "recording.timing.worker_timer",
    "create_app": "dashboard.app",
    "init": "session",
    "read": "reader",
    "show": "dashboard.notebook",
    "watch": "session",
}


def __getattr__(name: str) -> object:
    """Import a public name when it is first used.

    So a training job does not pay for importing Dash. And `dashtrain run` does not import NumPy before the
    script does, which may first want to set the number of threads.
    """
    if name == "errors":  # A script may filter `dashtrain.errors.DashtrainWarning` before all else.
        return import_module("dashtrain.errors")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dashtrain' has no attribute {name!r}")
    from dashtrain.startup.collector import load_module

    value = getattr(load_module(f"dashtrain.{_MODULE_BY_NAME[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
