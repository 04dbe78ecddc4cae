"""The job's own findings: made on its writer thread, or taken from the server's replies."""

from contextlib import suppress

from dashtrain.diagnosis.examination import Examination
from dashtrain.errors import StoreError
from dashtrain.recording.announcer import Announcer
from dashtrain.recording.delivery import Delivery
from dashtrain.records import Origin
from dashtrain.store.connection import explained
from dashtrain.transport.client import ServerWriter


class Examiner:
    def __init__(self, origin: Origin, delivery: Delivery, announcer: Announcer) -> None:
        self._delivery, self._announcer = delivery, announcer
        self._examination = Examination(origin)
        self.note = self._examination.note

    def look(self, *, is_last: bool) -> None:
        """While the store has trouble, only what is known already is told. Delivery reports the trouble."""
        store, findings = self._delivery.store, None
        if isinstance(store, ServerWriter):
            findings, store.findings = store.findings, None
        elif self._delivery.caught_up and self._examination.is_due(is_last=is_last):
            with suppress(StoreError), self._delivery.busy, explained(store.place):
                if store.connection:
                    findings = self._examination.look(store.connection, is_last=is_last)
        self._announcer.tell(findings, is_last=is_last)
