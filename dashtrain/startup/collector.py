"""Keeps the loading of dashtrain's modules from causing garbage collections in the job."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType


def load_module(name: str) -> ModuleType:
    """Import a module, within `loading_modules` if it is not loaded yet."""
    with nullcontext() if name in sys.modules else loading_modules():
        return import_module(name)


@contextmanager
def loading_modules() -> Iterator[None]:
    """Wrap imports that happen once in a process. The objects that they make become old at once.

    Python starts a full collection whenever the old objects have grown by a quarter. Our modules make most of
    that, and with torch loaded such a collection takes almost as long as all our imports. Objects that become
    old through `gc.unfreeze` are not counted.
    """
    if not gc.isenabled() or gc.get_freeze_count():  # The job manages the collector, or this call is nested.
        yield
        return
    gc.collect(1)  # The job's young garbage may hold tensors, so it must not become old.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()
