"""Checks the server that jobs send to, or else the port on which the dashboard would listen."""

import errno
import time
from contextlib import closing
from dataclasses import replace

import msgspec

from dashtrain.doctor.results import Result
from dashtrain.errors import DashtrainError
from dashtrain.settings import Settings
from dashtrain.transport import wire
from dashtrain.transport.address import Address, locate
from dashtrain.transport.client import Client, NoResponse


class _Description(msgspec.Struct):
    version: str
    read_only: bool


def check_server(url: str) -> Result:
    """Ask the server what a job asks at its start. Both requests only read."""
    address = locate(url)
    assert isinstance(address, Address)
    with closing(Client(address)) as client:
        try:
            description = client.ask("", _Description)
        except NoResponse as error:
            return Result("failed", str(error), "Check that the server runs, and that the URL is right.")
        start = time.perf_counter()
        client.ask("/batches", wire.Receipt)  # A read-only server refuses this too.
        milliseconds = 1000 * (time.perf_counter() - start)
    access = "accepts batches with this token" if address.token else "accepts batches without a token"
    return Result(
        "ok",
        f"{address} is dashtrain {description.version:.40}. "
        f"It {access}, and answers in {milliseconds:.0f} ms.",
    )


def check_port(host: str | None, port: str | None) -> Result:
    """Listen for a moment where the dashboard would. Nothing is sent to a program that has the port."""
    from dashtrain.dashboard.serving import listen  # This also shows that Dash can be imported.

    given = {name: value for name, value in {"host": host, "port": port}.items() if value is not None}
    settings = replace(Settings._from_environment(), **given)  # type: ignore[arg-type]
    try:
        listen(settings.host, settings.port).close()
    except DashtrainError as error:
        if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
            raise
        return Result("warning", str(error))  # It is often the user's own dashboard.
    port_name = f"Port {settings.port}" if settings.port else "A port"
    return Result("ok", f"{port_name} on {settings.host} is free.")
