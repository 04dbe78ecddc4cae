"""Delivers batches to a store, and keeps them on disk while the store cannot be used.

- `delivery` is the interface for the rest of `recording`.
- `pacing` decides how long a job collects records for one batch.
- `spool` is the queue of batches that are not stored yet.
- `courier` is the thread that sends them from the spool to the store.
- `retries` decides when the courier tries again after a failure.
- `ledger` counts what the store has confirmed, so that a loss can be reported.
- `leftovers` delivers the spools of other jobs.
"""
