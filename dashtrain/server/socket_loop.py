"""Waits for the sockets of waitress, at a cost that does not grow with the number of idle connections.

Every job keeps a connection open. Waitress's own loop asks each connection what it waits for, several times
for every request. With hundreds of jobs, that takes longer than answering them.
"""

import selectors
import time
from typing import Any

from waitress import wasyncore

# Waitress marks a connection that has timed out without any event, so all are looked at this often.
_SWEEP_SECONDS = 1.0


class SocketLoop:
    """Does the work of `wasyncore.loop` for the sockets in waitress's map of file descriptors."""

    def __init__(self, sockets: dict[int, Any], queued: set[Any]) -> None:
        """`queued` holds the connections whose requests wait for a thread. Nothing happens to those."""
        self._queued = queued
        self._had_event: set[Any] = set()
        self._sockets = sockets
        self._selector = selectors.DefaultSelector()
        self._events_by_socket: dict[Any, tuple[int, int]] = {}  # The descriptor, and the awaited events.
        # An idle connection only waits for a request, and that cannot change before it has had an event.
        self._busy: set[Any] = set()
        self._next_sweep_at = 0.0

    def run_once(self) -> None:
        """Wait for events, for a second at most, and handle them."""
        self._update_selector()
        for key, events in self._selector.select(_SWEEP_SECONDS):
            socket = key.data
            self._had_event.add(socket)
            if events & selectors.EVENT_READ:
                wasyncore.read(socket)
            if events & selectors.EVENT_WRITE and key.fd in self._sockets:
                wasyncore.write(socket)

    def close(self) -> None:
        """Release the selector. The sockets stay open."""
        self._selector.close()

    def _update_selector(self) -> None:
        candidates = (self._busy - self._queued) | self._had_event
        self._had_event.clear()
        # Closed sockets go first, because a new connection may have got the descriptor of one.
        for socket in list(candidates):
            descriptor, _events = self._events_by_socket[socket]
            if self._sockets.get(descriptor) is not socket:
                self._await(socket, descriptor, 0)
                self._busy.discard(socket)
                candidates.remove(socket)
                del self._events_by_socket[socket]

        is_sweep_due = time.monotonic() >= self._next_sweep_at
        if is_sweep_due or len(self._events_by_socket) < len(self._sockets):
            for descriptor, socket in self._sockets.items():
                if is_sweep_due or socket not in self._events_by_socket:
                    self._events_by_socket.setdefault(socket, (descriptor, 0))
                    candidates.add(socket)
        if is_sweep_due:
            self._next_sweep_at = time.monotonic() + _SWEEP_SECONDS

        for socket in candidates:
            events = selectors.EVENT_READ if socket.readable() else 0
            if socket.writable():
                events |= selectors.EVENT_WRITE
            self._await(socket, self._events_by_socket[socket][0], events)
            if events == selectors.EVENT_READ and not socket.accepting:
                self._busy.discard(socket)
            else:
                self._busy.add(socket)

    def _await(self, socket: Any, descriptor: int, events: int) -> None:
        _descriptor, old_events = self._events_by_socket[socket]
        if events == old_events:
            return
        if old_events:
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events, socket)
        self._events_by_socket[socket] = descriptor, events
