"""Diagnoses the jobs that send their batches to the server."""

from msgspec.structs import replace

from dashtrain.core.findings import Finding
from dashtrain.core.lru_cache import JOB_IDLE_SECONDS, LruCache
from dashtrain.core.records import Batch, Spans
from dashtrain.diagnosis.failures import FailureLog
from dashtrain.diagnosis.live import MAX_HANDOVERS, Handovers, LiveDiagnosis
from dashtrain.errors import StoreError, log_or_raise
from dashtrain.store.sessions.attempts import find_attempt
from dashtrain.store.writer import StoreWriter

_MAX_DIAGNOSED_JOBS = 2048
_CLOSING_SECONDS = 0.3  # The time that the last diagnosis of a job may take.

# The jobs of released versions know only these rules, and raise KeyError on any other. Never add to this set.
_RELEASED_RULES = frozenset(
    {
        *("non_finite", "divergence", "loss_spike", "not_learning", "overfitting", "skipped_steps"),
        *("vanishing_gradients", "exploding_gradients"),
        *("updates_too_large", "updates_too_small", "not_updating"),
        *("dead_units", "saturation", "signal_collapse", "input_scale"),
        *("memory_growth", "straggler", "data_starved", "replica_drift"),
    }
)


class JobDiagnoses:
    """Keeps the running diagnosis of each job. Only the thread that has the store's writer may use it."""

    def __init__(self) -> None:
        self._diagnoses: LruCache[LiveDiagnosis] = LruCache(_MAX_DIAGNOSED_JOBS, JOB_IDLE_SECONDS)
        self._handovers: Handovers = LruCache(MAX_HANDOVERS)
        self._failure_log = FailureLog()

    def update(self, store: StoreWriter, batch: Batch, min_period_seconds: float) -> list[Finding] | None:
        """Return the findings for the job of a batch that was just stored, or None if no update is due.

        Updates are at least `min_period_seconds` apart, unless the job ends, crashes or hangs.
        """
        findings = self._diagnose(store, batch, min_period_seconds)
        if findings and not batch.shows_finding_text:
            return _select_for_released_job(findings)
        return findings

    def _diagnose(self, store: StoreWriter, batch: Batch, min_period_seconds: float) -> list[Finding] | None:
        if _is_unfinished_copy(store, batch):
            return None
        if _is_finished_task(batch):
            return None  # The diagnosis of the driver covers all its tasks.
        writer = batch.origin.writer
        is_last = batch.status != "running"
        diagnosis = self._diagnoses.get(writer)
        if diagnosis is None:
            diagnosis = LiveDiagnosis(batch.origin, _CLOSING_SECONDS, self._handovers, self._failure_log)
        diagnosis.invalidate_if_rewritten(batch.records)
        self._diagnoses.put(writer, diagnosis)
        try:
            if not diagnosis.is_due(is_last=is_last, min_period_seconds=min_period_seconds):
                return None
            with store.writing() as connection:
                return diagnosis.update(connection, is_last=is_last)
        except StoreError:  # The next batch will meet the same trouble, and its job will get that error.
            return None
        except Exception:  # The batch is stored, so its job must get the receipt.
            log_or_raise("The diagnosis failed.")
            return None
        finally:
            if is_last:
                self._diagnoses.forget(writer)


def _is_unfinished_copy(store: StoreWriter, batch: Batch) -> bool:
    """Return whether a session is being copied, and more of this worker is still to come."""
    if not batch.is_late or batch.updated is None or batch.last_step is not None:
        return False
    # Only the latest attempt brings the last step. But a worker that never completed a step has none.
    attempt = find_attempt(store.open(), batch.origin.writer)
    return batch.is_part or attempt is None or attempt.last_step is not None


def _is_finished_task(batch: Batch) -> bool:
    """Return whether this is the single batch of a Spark task, which holds only spans."""
    has_only_spans = bool(batch.records) and all(isinstance(record, Spans) for record in batch.records)
    return has_only_spans and batch.status != "running" and batch.origin.rank is None


def _select_for_released_job(findings: list[Finding]) -> list[Finding]:
    """Return the findings that a released job can put into words.

    Such a job alerts only on findings without a cause. So if a cause is left out, its effects stand alone.
    """
    selected = [finding for finding in findings if finding.rule in _RELEASED_RULES and not finding.is_custom]
    selected_ids = {finding.id for finding in selected}
    return [
        finding if finding.cause in selected_ids else replace(finding, cause=None) for finding in selected
    ]
