"""Talking to a dashtrain server."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from dashtrain.diagnosis.findings import Finding
from dashtrain.errors import (
    AccessDenied,
    ArgumentError,
    BatchRefused,
    DashtrainError,
    NotFound,
    ServerAway,
    StoreError,
)
from dashtrain.names import printable
from dashtrain.records import Batch, Facts, count_records
from dashtrain.store.sessions import Progress
from dashtrain.store.writing import StoreWriter
from dashtrain.transport import wire
from dashtrain.transport.address import Address, Place

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

CONNECT_SECONDS, ANSWER_SECONDS = 3.0, 10.0
_CLOCK_TOLERANCE_SECONDS = 0.02


class Client:
    """For one thread at a time. It follows no redirect, which could take the token elsewhere."""

    def __init__(self, address: Address, answer_seconds: float = ANSWER_SECONDS) -> None:
        self.address = address
        self._timeout = CONNECT_SECONDS, answer_seconds
        self._session: requests.Session | None = None

    def ask(
        self, route: str, form: type[T], query: Mapping[str, Any] | None = None, body: bytes | None = None
    ) -> T:
        import requests  # A tenth of a second that a job with a local store does not need.

        address = self.address
        self._session = self._session or requests.Session()
        try:
            answer = self._session.request(
                "GET" if body is None else "POST",
                f"{address.url}{wire.API}{route}",
                params=query,
                data=body,
                headers={**address.headers, **({} if body is None else {"Content-Type": wire.MEDIA_TYPE})},
                auth=self._sign,
                timeout=self._timeout,
                verify=address.ca_file or True,
                allow_redirects=False,
            )
        except requests.exceptions.SSLError as error:
            raise ServerAway(
                f"There is no secure connection to {address} ({_cause(error)}). For a private "
                "authority, give "
                "its certificate in ca_file= or DASHTRAIN_CA_FILE."
            ) from error
        except OSError as error:
            raise ServerAway(f"{address} cannot be reached ({_cause(error)}).") from error
        if answer.status_code == 200:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(answer.content, type=form)
        raise self._explained(answer, is_batch=route == "/batches")

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _sign(self, request: "requests.PreparedRequest") -> "requests.PreparedRequest":
        """A proxy's own `Authorization`, if one is among the headers, is left in place."""
        if token := self.address.token:
            is_taken = "Authorization" in request.headers
            request.headers.update(
                {"X-Dashtrain-Token": token} if is_taken else {"Authorization": f"Bearer {token}"}
            )
        return request

    def _explained(self, answer: "requests.Response", *, is_batch: bool) -> DashtrainError:
        status, said = answer.status_code, ""
        with suppress(ValueError, KeyError, TypeError):
            said = printable(str(answer.json()["error"])[:1000])
        if status in (401, 403):
            cure = "A proxy may want headers= or DASHTRAIN_HEADERS."
            return AccessDenied(f"{self.address} refused access ({status}). {said or cure}")
        if is_batch and (status == 413 or (said and status == 400)):
            return BatchRefused(
                said or "The body is over the size limit of the server, or of a proxy before it."
            )
        if said and not is_batch and status in (400, 404):
            return (ArgumentError if status == 400 else NotFound)(said)
        if status >= 500 or status in (408, 429):
            return ServerAway(f"{self.address} answered {status}. {said}".strip())
        hint = f"It points to {printable(answer.headers['Location'])[:200]}. " if answer.is_redirect else ""
        return StoreError(
            f"{self.address} is not a dashtrain server ({status}). {hint}Check the address and its prefix."
        )


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(
        getattr(error, "verify_message", None) or getattr(error, "strerror", None) or type(error).__name__
    )


class ServerWriter:
    """What `StoreWriter` is to a file."""

    def __init__(self, address: Address) -> None:
        self.place = address
        self.clock_offset = 0.0  # From this machine's clock to the server's.
        self.findings: list[Finding] | None = None  # The latest that the server told of.
        self.pause = 0.0
        self._client = Client(address)

    def prepare(self) -> None:
        """Raises `AccessDenied` unless this client may write."""
        self._receipt(None)

    def append(self, batch: Batch) -> int:
        """Returns after the commit, with the last sequence number that is stored."""
        receipt = self._receipt(wire.encode(batch))
        self.findings = self.findings if receipt.findings is None else receipt.findings
        self.pause = receipt.pause
        return receipt.sequence

    def read_progress(
        self, session: str, worker: str, start_step: int | None, *, in_lockstep: bool
    ) -> Progress | None:
        query = {"session": session, "worker": worker, "start_step": start_step, "lockstep": int(in_lockstep)}
        return self._client.ask("/progress", _Resume, query).progress

    def close(self) -> None:
        self._client.close()

    def _receipt(self, body: bytes | None) -> wire.Receipt:
        """The server read its clock between the question and the answer, which bounds the offset."""
        asked = time.time()
        receipt = self._client.ask("/batches", wire.Receipt, body=body)
        least, most = receipt.time - time.time(), receipt.time - asked
        if not least - _CLOCK_TOLERANCE_SECONDS <= self.clock_offset <= most + _CLOCK_TOLERANCE_SECONDS:
            self.clock_offset = least
        return receipt


class _Resume(msgspec.Struct):
    progress: Progress | None


AnyWriter = StoreWriter | ServerWriter


def writer_for(place: Place, *, lock_seconds: float = 5.0) -> AnyWriter:
    return StoreWriter(place, timeout=lock_seconds) if isinstance(place, Path) else ServerWriter(place)


def append_what_is_taken(writer: AnyWriter, batch: Batch) -> BatchRefused | None:
    """Of a refused batch the descriptions, or at least the status, still go in. Returns the refusal."""
    try:
        writer.append(batch)
    except BatchRefused as refusal:
        facts = [each for each in batch.records if isinstance(each, Facts)]
        for records in [facts, [each for each in facts if each.section != "graph"], []] if facts else [[]]:
            with suppress(BatchRefused):
                writer.append(
                    replace(batch, records=[*records], dropped=batch.dropped + count_records(batch))
                )
                break
        return refusal
    return None
