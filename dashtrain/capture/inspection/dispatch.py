"""Hands each event to the checks that want it, and keeps their work away from the job."""

import importlib
import pkgutil
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch

from dashtrain.capture.inspection import checks
from dashtrain.capture.inspection.check import Check, Job
from dashtrain.capture.inspection.events import FunctionCall
from dashtrain.kernels import hide_from_dispatch_modes, is_capturing
from dashtrain.startup.collector import loading_modules


@cache
@loading_modules()
def list_check_types() -> list[type[Check]]:
    """Return the checks in the modules of `checks/`."""
    check_types = []
    for module_info in pkgutil.iter_modules(checks.__path__, prefix=f"{checks.__name__}."):
        module = importlib.import_module(module_info.name)
        for member in vars(module).values():
            is_defined_here = isinstance(member, type) and member.__module__ == module.__name__
            if is_defined_here and issubclass(member, Check):
                check_types.append(member)
    return check_types


class Dispatcher:
    """Holds one instance of each check."""

    def __init__(self, job: Job) -> None:
        self.checks = [check_type(job) for check_type in list_check_types()]
        self.is_busy = False  # Whether a check is running, whose calls the tracer must ignore.
        self.seconds = 0.0  # The time that the checks have taken.
        self._recorder = job.recorder
        self._glimpse_events: Collection[str] = ()
        self.index_checks()

    def index_checks(self) -> None:
        self._checks_by_event: dict[str, list[Check]] = defaultdict(list)
        for check in self.checks:
            for event, default in vars(Check).items():
                is_event = event.startswith(("on_", "before_", "after_"))
                if is_event and getattr(type(check), event) is not default:
                    self._checks_by_event[event].append(check)
        self.index_functions()

    def index_functions(self) -> None:
        """Read anew which functions each check wants to see."""
        self.checks_by_function: dict[str, list[Check]] = {}
        for check in self.checks:
            for name in check.functions:
                self.checks_by_function.setdefault(name, []).append(check)

    def limit_to_glimpse(self, events: Collection[str]) -> None:
        """From now on, send these events only to the checks that take glimpses."""
        self._glimpse_events = events

    def send(self, event: str, *arguments: object) -> None:
        """Call the method of this name in each check that overrides it."""
        if receivers := self._checks_by_event.get(event):
            self._call(receivers, event, arguments)

    def send_function(self, call: FunctionCall) -> None:
        if receivers := self.checks_by_function.get(call.name):
            self._call(receivers, "on_function", (call,))

    def send_to(self, check: Check, method: str, *arguments: object) -> None:
        if check in self.checks:
            self._call([check], method, arguments)

    def _call(self, receivers: Sequence[Check], event: str, arguments: tuple[object, ...]) -> None:
        if event in self._glimpse_events:
            receivers = [check for check in receivers if check.takes_glimpses]
        if self.is_busy or not receivers or is_capturing():
            return
        began_at = time.perf_counter()
        self.is_busy = True
        try:
            with hide_from_dispatch_modes(), torch.no_grad(), np.errstate(all="ignore"):
                for check in receivers:
                    try:
                        getattr(check, event)(*arguments)
                    except Exception as error:
                        self._switch_off(check, error)
            self._recorder.observations.publish_news()
        finally:
            self.is_busy = False
            self.seconds += time.perf_counter() - began_at

    def _switch_off(self, check: Check, error: Exception) -> None:
        self.checks = [other for other in self.checks if other is not check]
        self.index_checks()
        check.set_state("failed")
        self._recorder.faults.failed(f"the check for {' and '.join(check.rules)}", error, dropped=0)
