"""What a training script uses: `init`, `watch` and `Session`."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from dashtrain.core.records import Kind, Status
from dashtrain.errors import ArgumentError, is_disabled
from dashtrain.media import find_media
from dashtrain.recording.config import StatsConfig
from dashtrain.recording.incidents.endings import find_escaping_error
from dashtrain.recording.incidents.signals import SIGNALS
from dashtrain.recording.process.identity import make_origin
from dashtrain.recording.process.launch import new_id
from dashtrain.recording.process.lifecycle import PROCESS, status_after
from dashtrain.recording.process.ray_jobs import anchor_store
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.timing.clocks import TimeSource, checked_source
from dashtrain.recording.timing.fetching import Timed
from dashtrain.recording.values import as_integer
from dashtrain.settings import StorePath
from dashtrain.startup.collector import load_module
from dashtrain.transport.address import locate

# `dashtrain.capture` imports torch, so this module imports it only inside the functions that need it.
if TYPE_CHECKING:
    from dashtrain.capture.watcher import Watcher

T = TypeVar("T")

# Wrong arguments of one method share a warning if this many characters of their messages agree.
_CAUSE_CHARACTERS = 16

# A model keeps its session alive, but not the reverse. A session finishes once nothing refers to it.
_session_by_model: "weakref.WeakKeyDictionary[object, Session]" = weakref.WeakKeyDictionary()
_sessions_by_writer: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()
# `dashtrain run` adds a function here, which is called with each session that opens.
opening_listeners: "list[Callable[[Session], None]]" = []


class _Run:
    """The parts of a session that are needed to finish it, even after the `Session` object is deleted."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.watcher: Watcher | None = None

    def end(self, status: Status = "finished", error: BaseException | None = None) -> None:
        """Stop recording, without waiting for the writer. In a forked child this does nothing.

        `error` is the exception that has ended the training.
        """
        SIGNALS.yield_to_signal()
        if self.recorder.process != os.getpid() or not self.recorder.close():
            return
        watcher = self.watcher
        self.watcher = None
        try:
            if error is not None:
                with self.recorder.faults.guard("recording the crash", dropped=0):
                    self.recorder.incidents.record_error(error)
            if watcher:
                with self.recorder.faults.guard("recording the final parameters"):
                    watcher.close()
        finally:
            self.recorder.provenance.close(error)
            self.recorder.arena.release()
            self.recorder.writer.stop(status)


class Session:
    """Records one worker's part of one training job.

    Do not create a session directly: call `dashtrain.init` or `dashtrain.watch`. A session ends with
    `finish`, at the end of its `with` block, when the process exits, or when neither the session nor its
    model is referred to any more. A pickled or copied session records nothing.

    Wrong arguments to `init` and `watch` raise an error. Nothing else does: a problem gives one warning, and
    training goes on. With `DASHTRAIN_STRICT=1`, a fault inside dashtrain is raised instead.

    Example:
        with dashtrain.watch(model, optimizer, name="baseline") as session:
            for inputs, targets in session.timed(loader):
                optimizer.zero_grad()
                loss = loss_function(model(inputs), targets)
                loss.backward()
                optimizer.step()
                session.log(loss=loss)
    """

    def __init__(self, id: str, recorder: Recorder | None) -> None:
        self._id = id
        self._run = None if recorder is None else _Run(recorder)
        if self._run:
            PROCESS.add(self._run.recorder.writer, self._run.end)
            finalizer = weakref.finalize(self, self._run.end)
            finalizer.atexit = False  # At exit, `PROCESS` ends the session with the process's status.

    @property
    def id(self) -> str:
        """The id that was passed to `init`, or a new one. Pass it to `init` again to resume the session.

        Example:
            torch.save({"model": model.state_dict(), "session": session.id}, "checkpoint.pt")
        """
        return self._id

    def watch(
        self, model: Any, optimizer: Any = None, *, scaler: Any = None, prefix: str | None = None
    ) -> Self:
        """Record the parameters, gradients, updates, activations and graph of a PyTorch model.

        A session can watch several models. Calling this again for the same model replaces its optimizers.
        Any other session that watches the model is finished first.

        Args:
            model: A `torch.nn.Module`. It may be wrapped, for example by DDP or `torch.compile`.
            optimizer: The model's optimizer, an object that wraps one, or a list of them. The session's
                first optimizer counts the steps. Without one, each backward pass is a step, and no updates
                are recorded.
            scaler: The `torch.amp.GradScaler` of a mixed-precision job, so that skipped steps are marked.
            prefix: Text to put before the model's names: "G" gives `G.fc.weight`. Without it, a second
                model gets the name of its class.

        Returns:
            This session.

        Raises:
            DashtrainError: An argument is wrong, or the session has finished.

        Example:
            session = dashtrain.init(name="gan")
            session.watch(critic, critic_optimizer, prefix="D")
            session.watch(generator, generator_optimizer, prefix="G")
        """
        _check_watch_arguments(model, optimizer, scaler, prefix)
        run = self._run
        if run is None or run.recorder.process != os.getpid():
            return self
        if run.recorder.is_closed:
            raise ArgumentError("This session has finished. Start another with dashtrain.watch().")
        from dashtrain.capture.arguments import OLDEST_TORCH, is_torch_supported, list_optimizers
        from dashtrain.capture.modules import unwrap

        if not is_torch_supported():
            message = "watch() needs torch {}.{} or later, so only what is logged is recorded. Upgrade torch."
            run.recorder.faults.warn("torch", message.format(*OLDEST_TORCH))
            return self
        _finish_session_of(model, unless=self)
        _session_by_model[unwrap(model)] = self
        run.recorder.provenance.note_model(model)
        with run.recorder.faults.guard("watching the model"):
            if run.watcher is None:
                run.watcher = load_module("dashtrain.capture.watcher").Watcher(run.recorder)
            run.watcher.add(model, list_optimizers(optimizer), scaler, prefix)
        return self

    def log(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        *,
        step: int | None = None,
        time: float | None = None,
        **more: Any,
    ) -> None:
        """Record scalars and media. The training loss leads the overview, and the diagnosis follows it.

        Several threads may call this at once. It does not wait for a CUDA device, so `.item()` is not needed.
        Media are encoded and stored in the background, and never move the step.

        Args:
            values: A mapping from names to numbers, or to arrays or tensors with one element. Nested
                mappings give names like `val/loss`. A value may also be a medium, such as an `Image`, or a
                list of media.
            step: The step of these values. A value then replaces an earlier one of the same name and step.
                By default the step is that of the latest backward pass, and values of one name are averaged.
                If no optimizer is watched, the step advances whenever a name repeats. A series whose
                numbers are plainly another counter, such as tokens or epochs, gets its own x axis.
            time: When the values were measured, in seconds since 1970. The default is now.
            **more: More values, as keywords.

        Example:
            session.log(loss=loss)
            session.log({"val/loss": 0.31, "val/accuracy": 0.92}, step=1000)
            session.log(samples=dashtrain.Image(images))
        """
        run = self._get_open_run("log")
        if run is None:
            return
        try:
            if values is not None and not isinstance(values, Mapping):
                raise ArgumentError("values need names, as in log(loss=0.5) or log({'val/loss': 0.5}).")
            all_values = {**values, **more} if values else more
            watcher = run.watcher
            if watcher:
                watcher.steps.before_logging(all_values)
            has_started_burst = run.recorder.log(all_values, step, time)
            if has_started_burst and watcher:
                watcher.steps.prepare_burst()
        except Exception as error:
            self._handle_error("log", error)

    def set_axis(self, names: str | Sequence[str], axis: str) -> None:
        """Say what some scalars are drawn against. Call this before they are logged.

        Args:
            names: A scalar's name, a glob such as `val/*`, or a list of them. An exact name wins over a
                glob, and a later glob wins over an earlier one.
            axis: The name of another scalar, whose latest value is then the x value. If no scalar has that
                name, it is the label of the numbers that are passed as `step=`, which are then not taken as
                the job's steps. `"step"` says that they are the job's steps.

        Example:
            session.set_axis("val/*", "epoch")
            session.log({"val/loss": 0.31, "epoch": 2.5})
            session.set_axis("perplexity", "tokens")
            session.log(perplexity=14.2, step=5_000_000)
        """
        run = self._get_open_run("set_axis")
        if run is None:
            return
        try:
            run.recorder.set_axis(names, axis)
        except Exception as error:
            self._handle_error("set_axis", error)

    def due(self, step: int) -> bool:
        """Tell whether a step should get a report, so that arrays are collected only when they are needed.

        Args:
            step: The step, counted from 0.

        Returns:
            True if the schedule wants a report of this step. A disabled or finished session wants none.

        Example:
            if session.due(step):
                session.report(step, parameters=parameters, gradients=gradients)
        """
        try:
            run = self._get_open_run("due")
            return run is not None and run.recorder.schedule.due(as_integer(step, "step"))
        except Exception as error:
            self._handle_error("due", error)
            return False

    def report(
        self,
        step: int,
        *,
        parameters: Any = None,
        gradients: Any = None,
        updates: Any = None,
        activations: Any = None,
        learning_rates: Any = None,
        examples: int | None = None,
        metadata: Any = None,
    ) -> None:
        """Record tensor statistics from any framework, whether or not the step is due.

        Each of the four kinds is a `{name: array}` mapping, or a nested tree, which gives names like `a/b`.

        Args:
            step: The step, counted from 0.
            parameters: The weights after the step.
            gradients: The gradients that the optimizer used.
            updates: The old weights minus the new weights.
            activations: The outputs of the layers.
            learning_rates: One number, or a tree with the same structure as `parameters`.
            examples: The size of this step's batch.
            metadata: Anything that identifies the batch. It is stored as JSON.

        Example:
            if session.due(step):
                session.report(step, parameters=params, gradients=grads, learning_rates=0.01, examples=64)
        """
        run = self._get_open_run("report")
        if run is None:
            return
        self.batch(examples=examples, metadata=metadata)
        trees: dict[Kind, Any] = {
            "parameters": parameters,
            "gradients": gradients,
            "updates": updates,
            "activations": activations,
        }
        try:
            run.recorder.report(step, trees, learning_rates)
        except Exception as error:
            self._handle_error("report", error)

    def batch(self, *, examples: int | None = None, metadata: Any = None) -> None:
        """Describe the current batch. Call this at any point before its optimizer step.

        Args:
            examples: The size of the batch. By default it is the first dimension of the model's first input.
                While a model is watched, several calls within one step are added up as micro-batches.
            metadata: Anything that identifies the batch. It is stored as JSON if the step gets a report, or
                if its loss is not finite.

        Example:
            session.batch(examples=len(texts), metadata={"shard": shard, "rows": row_ids})
        """
        run = self._get_open_run("batch")
        if run is None:
            return
        try:
            watcher = run.watcher
            if watcher:
                watcher.steps.before_logging()
            run.recorder.describe_batch(examples, metadata)
        except Exception as error:
            self._handle_error("batch", error)

    def timed(self, iterable: Iterable[T]) -> Timed[T]:
        """Record each wait for a batch as the phase `data`.

        Args:
            iterable: A data loader, or any other iterable of batches.

        Returns:
            An iterable of the same batches. It has the length and the attributes of the loader.

        Example:
            for inputs, targets in session.timed(loader):
                train_step(inputs, targets)
        """
        return Timed(iterable, lambda: self._recorder)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Time a block of code, as a part of the step that is under way.

        Args:
            name: The name of the span. Use the same name at every step, since the number of names is limited.

        Returns:
            A context manager.

        Example:
            with session.span("checkpoint"):
                torch.save(model.state_dict(), "model.pt")
        """
        run = self._get_open_run("span")
        if run is not None:
            try:
                name = run.recorder.timeline.register_span_name(name)
            except ArgumentError as error:
                self._handle_error("span", error)
                run = None
        if run is None:
            yield
            return
        step = run.recorder.clock.upcoming
        start = perf_counter()
        open_spans = run.recorder.incidents.open_spans
        open_spans.append(name)
        try:
            yield
        finally:
            open_spans.remove(name)
            run.recorder.timeline.add_span(name, step, start)

    def flush(self) -> bool:
        """Wait until everything that was recorded so far, including media, is committed to the store.

        Returns:
            False if the store cannot take the records now, and otherwise True.

        Example:
            session.flush()
            losses = dashtrain.read().scalars(session.id, "loss")
        """
        recorder = self._recorder
        return recorder is None or recorder.writer.flush_with_media()

    def finish(self) -> None:
        """End the session, and wait for its last commit. A second call does nothing.

        In a `finally` block, this records the exception that passes through, as a `with` block does.

        Example:
            session = dashtrain.init()
            session.log(loss=0.5)
            session.finish()
        """
        error = find_escaping_error()
        self._finish(status_after(error), error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._finish(status_after(error), error)

    def __repr__(self) -> str:
        return f"<dashtrain.Session {self._id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Make copies that record nothing, for example in a saved model or a spawned data loader."""
        return Session, (self._id, None)

    # The drop-ins, the callbacks in `dashtrain.integrations` and `dashtrain run` use the next members too.

    def _log_counted(
        self, values: Mapping[str, Any], count: object, time: float | None = None, *, replaces: bool = False
    ) -> None:
        """Record scalars and media at a script's own counter: our step, an epoch, tokens, or None.

        Values of one name and count are averaged, unless the later one `replaces` the earlier. Media are
        put side by side instead. A count that is no whole number is taken as None.
        """
        run = self._get_open_run("log")
        if run is None:
            return
        try:
            if count is not None:
                try:
                    count = as_integer(count, "a step")
                except ArgumentError as error:
                    run.recorder.faults.warn("count", f"{error} Such values get the job's own step.")
                    count = None
            watcher = run.watcher
            if watcher:
                watcher.steps.before_logging(values)
            has_started_burst = run.recorder.log(values, count, time, is_counted=True, replaces=replaces)
            if has_started_burst and watcher:
                watcher.steps.prepare_burst()
        except Exception as error:
            self._handle_error("log", error)

    @property
    def _recorder(self) -> Recorder | None:
        """The recorder, or None if the session is disabled or finished, or this is a forked child."""
        run = self._run
        if run is None or run.recorder.is_closed or run.recorder.process != os.getpid():
            return None
        return run.recorder

    @property
    def _watcher(self) -> "Watcher | None":
        """What watches the PyTorch models of an open session, or None if it watches none."""
        return self._run.watcher if self._run and self._recorder else None

    def _record_final_parameters(self) -> None:
        """Record the watched models' parameters now, in place of those that they have at the finish."""
        if self._run and self._run.watcher:
            self._run.watcher.record_final_parameters()

    def _stop_watching(self) -> None:
        """Record the final parameters and remove all hooks, but stay open for what is logged."""
        run = self._run
        if run and (watcher := self._watcher):
            run.watcher = None
            with run.recorder.faults.guard("recording the final parameters"):
                watcher.close()

    def _finish(self, status: Status, error: BaseException | None = None) -> None:
        if self._run and self._run.recorder.process == os.getpid():
            self._run.end(status, error)
            self._run.recorder.writer.join()

    def _get_open_run(self, method: str) -> _Run | None:
        """Return the run, or None if nothing is recorded. Warn if `method` was called after the finish."""
        run = self._run
        if run is None or run.recorder.process != os.getpid():
            return None
        if run.recorder.is_closed:
            run.recorder.warn_of_late_call(method)
            return None
        run.recorder.faults.raise_deferred()
        return run

    def _handle_error(self, method: str, error: Exception) -> None:
        """Turn an error inside a public method into a warning."""
        assert self._run is not None
        faults = self._run.recorder.faults
        if isinstance(error, ArgumentError):
            cause = f"{method} {str(error)[:_CAUSE_CHARACTERS]}"
            faults.warn(cause, f"{method}() ignored what it was given: {error}", dropped=1)
        else:
            faults.failed(f"{method}()", error)


def init(
    *,
    name: str | None = None,
    id: str | None = None,
    project: str | None = None,
    config: Any = None,
    worker: str | int | None = None,
    store: StorePath | None = None,
    stats: StatsConfig | None = None,
    start_step: int | None = None,
    time_source: TimeSource | None = None,
    token: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: StorePath | None = None,
) -> Session:
    """Open a session. For a PyTorch model, `watch` opens a session and watches the model in one call.

    With `DASHTRAIN_DISABLED=1`, the session does nothing.

    Args:
        name: The name that the dashboard shows for the session.
        id: The session's id. If this worker has written to that session before, it is resumed in a new
            attempt. The default is `DASHTRAIN_SESSION`, or else a new id.
        project: A name that groups related sessions. The default is `DASHTRAIN_PROJECT`.
        config: The job's settings, such as a dict, a dataclass or an `argparse.Namespace`.
        worker: The name or rank of this process in a distributed job. The default is its rank, or else 0.
        store: The path of a SQLite file, or the URL of a server. The default is `DASHTRAIN_STORE`, or else
            `./dashtrain.db`.
        stats: A `StatsConfig` that says what is recorded, and how often.
        start_step: The first step. The default is 0, or the step at which a resumed session left off.
        time_source: A function that returns the seconds since 1970. The default is the store's clock.
        token: The server's access token. The default is `DASHTRAIN_TOKEN`.
        headers: More HTTP headers to send to the server. The default is `DASHTRAIN_HEADERS`.
        ca_file: A file of CA certificates to verify the server with. The default is `DASHTRAIN_CA_FILE`.

    Returns:
        The open session.

    Raises:
        DashtrainError: An argument is wrong.

    Example:
        with dashtrain.init(name="baseline", config={"learning_rate": 0.01}) as session:
            for batch in batches:
                session.log(loss=train_step(batch))
    """
    check_init_arguments(stats=stats, start_step=start_step, time_source=time_source)
    origin = make_origin(name=name, id=id, project=project, worker=worker)
    if is_disabled():
        return Session(origin.session or new_id(), None)
    PROCESS.prepare()
    recorder = Recorder(
        locate(anchor_store(store), token, headers, ca_file),
        origin,
        StatsConfig() if stats is None else stats,
        None if start_step is None else int(start_step),
        checked_source(time_source),
        find_media,
    )
    if config is not None:
        recorder.record_config(config)
    session = Session(recorder.origin.session, recorder)
    _sessions_by_writer[recorder.origin.writer] = session
    for listener in opening_listeners:
        listener(session)
    return session


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    scaler: Any = None,
    name: str | None = None,
    id: str | None = None,
    project: str | None = None,
    config: Any = None,
    worker: str | int | None = None,
    store: StorePath | None = None,
    stats: StatsConfig | None = None,
    start_step: int | None = None,
    time_source: TimeSource | None = None,
    token: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: StorePath | None = None,
) -> Session:
    """Open a session that watches a PyTorch model. This calls `init`, and then `Session.watch`.

    A session that already watches the model is finished first.

    Args:
        model: A `torch.nn.Module`. It may be wrapped, for example by DDP or `torch.compile`.
        optimizer: The model's optimizer, an object that wraps one, or a list of them, of which the first
            counts the steps. Without one, each backward pass is a step, and no updates are recorded.
        scaler: The `torch.amp.GradScaler` of a mixed-precision job, so that skipped steps are marked.
        name: The name that the dashboard shows for the session.
        id: The session's id. If this worker has written to that session before, it is resumed in a new
            attempt. The default is `DASHTRAIN_SESSION`, or else a new id.
        project: A name that groups related sessions. The default is `DASHTRAIN_PROJECT`.
        config: The job's settings, such as a dict, a dataclass or an `argparse.Namespace`.
        worker: The name or rank of this process in a distributed job. The default is its rank, or else 0.
        store: The path of a SQLite file, or the URL of a server. The default is `DASHTRAIN_STORE`, or else
            `./dashtrain.db`.
        stats: A `StatsConfig` that says what is recorded, and how often.
        start_step: The first step. The default is 0, or the step at which a resumed session left off.
        time_source: A function that returns the seconds since 1970. The default is the store's clock.
        token: The server's access token. The default is `DASHTRAIN_TOKEN`.
        headers: More HTTP headers to send to the server. The default is `DASHTRAIN_HEADERS`.
        ca_file: A file of CA certificates to verify the server with. The default is `DASHTRAIN_CA_FILE`.

    Returns:
        The open session.

    Raises:
        DashtrainError: An argument is wrong.

    Example:
        session = dashtrain.watch(model, optimizer, name="baseline")
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = loss_function(model(inputs), targets)
            loss.backward()
            optimizer.step()
            session.log(loss=loss)
    """
    _check_watch_arguments(model, optimizer, scaler, None)
    _finish_session_of(model)  # This comes before `init`, so that a resume finds that session's last step.
    session = init(
        name=name,
        id=id,
        project=project,
        config=config,
        worker=worker,
        store=store,
        stats=stats,
        start_step=start_step,
        time_source=time_source,
        token=token,
        headers=headers,
        ca_file=ca_file,
    )
    return session.watch(model, optimizer, scaler=scaler)


def list_open_sessions() -> list[Session]:
    """Return the sessions that this process records into, from the oldest to the newest."""
    return [session for session in list(_sessions_by_writer.values()) if session._recorder]


def check_init_arguments(**arguments: Any) -> None:
    """Raise the error that `init` would raise for these arguments, without opening anything."""
    stats = arguments.get("stats")
    if stats is not None and not isinstance(stats, StatsConfig):
        raise ArgumentError(f"stats must be a StatsConfig, such as StatsConfig(every=10), not {stats!r}.")
    if arguments.get("start_step") is not None:
        as_integer(arguments["start_step"], "start_step")
    checked_source(arguments.get("time_source"))
    if arguments.get("store") is not None:
        locate(arguments["store"], arguments.get("token"), arguments.get("headers"), arguments.get("ca_file"))
    make_origin(
        name=arguments.get("name"),
        id=arguments.get("id"),
        project=arguments.get("project"),
        worker=arguments.get("worker"),
    )


def _check_watch_arguments(model: Any, optimizer: Any, scaler: Any, prefix: Any) -> None:
    if "torch" not in sys.modules:
        raise ArgumentError("watch() takes a PyTorch model. For other frameworks use init() and report().")
    from dashtrain.capture.arguments import check_arguments

    check_arguments(model, optimizer, scaler, prefix)


def _finish_session_of(model: Any, *, unless: Session | None = None) -> None:
    """Finish the session that watches a model, if there is one and it is not `unless`."""
    from dashtrain.capture.modules import unwrap

    session = _session_by_model.get(unwrap(model))
    if session is not None and session is not unless:
        session.finish()
