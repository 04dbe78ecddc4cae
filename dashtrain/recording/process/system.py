"""Describes the job's hardware and software, and samples its memory, load and garbage collection."""

import gc
import math
import os
import platform
import socket
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from dashtrain.core import internals
from dashtrain.core.records import Facts, Points, Record
from dashtrain.recording.config import StatsConfig
from dashtrain.recording.process.containers import find_cpu_quota, find_memory_limit
from dashtrain.recording.process.devices import Device, list_devices

# A job is sampled often at its start, and later at a rate that suits a job of several weeks.
EARLY_PHASE_SECONDS = 600
EARLY_PERIOD_SECONDS = 2
LATER_PERIOD_SECONDS = 10
_MIN_LOAD_INTERVAL_SECONDS = 0.1  # The system counts CPU time in ticks of 10 ms, so less is too imprecise.
_CHILD_MEMORY_TIME_FRACTION = 0.002  # Reading the memory of child processes may take this part of the time.
_GC_GENERATIONS = 3

_LIBRARIES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "keras",
    "jax",
    "tensorflow",
    "numpy",
)


class _CpuTimes(NamedTuple):
    """The counters from which the CPU load is computed, in seconds."""

    wall: float
    process: float
    host_total: float
    host_idle: float


class SystemProbe:
    """Produces the system records of one session. Only the writer thread may use it."""

    def __init__(self, stats: StatsConfig) -> None:
        self._stats = stats
        self._process = psutil.Process()
        self._started_at = time.monotonic()
        self._next_sample_at = self._started_at
        self._last_cpu_times: _CpuTimes | None = None
        self._device_names: list[str] | None = None
        host_bytes = int(psutil.virtual_memory().total)
        self._container_limit = find_memory_limit(host_bytes)
        self._process_limit_bytes = self._container_limit.size_bytes if self._container_limit else host_bytes
        self._cpu_quota = find_cpu_quota()
        self._child_memory = _ChildMemorySampler()
        self._gc_timer = _GarbageCollectionTimer() if stats.garbage_collection else None

    def read(self, timestamp: float, *, force: bool = False) -> list[Record]:
        """Return a sample with this timestamp, but only if a sample is due, or `force` is true."""
        monotonic_time = time.monotonic()
        if monotonic_time < self._next_sample_at and not force:
            return []
        is_early = monotonic_time - self._started_at < EARLY_PHASE_SECONDS
        period = EARLY_PERIOD_SECONDS if is_early else LATER_PERIOD_SECONDS
        # The period counts from when this sample was due. Batches may be one period apart, and else every
        # other batch would come a moment too early.
        due_at = min(self._next_sample_at, monotonic_time)
        self._next_sample_at = max(due_at + period, monotonic_time + period / 2)

        stats = self._stats
        devices = list_devices() if stats.memory or stats.performance or stats.hardware else []
        records = self._describe_if_devices_changed(devices)
        values: dict[str, float] = {}
        if stats.memory:
            values |= self._read_memory(devices)
        if stats.performance:
            values |= self._read_load(devices)
        if self._gc_timer:
            values |= self._gc_timer.read()
        milliseconds = int(timestamp * 1000)  # A system series uses this as its step.
        for name, value in values.items():
            records.append(Points("system", name, [milliseconds], [timestamp], [float(value)]))
        return records

    def close(self) -> None:
        """Remove the hook on the garbage collector."""
        if self._gc_timer:
            self._gc_timer.close()

    def _describe_if_devices_changed(self, devices: list[Device]) -> list[Record]:
        """Describe the machine at the first call, and again if the job starts to use another device."""
        device_names = [device.name for device in devices]
        if device_names == self._device_names:
            return []
        self._device_names = device_names
        records: list[Record] = []
        if self._stats.hardware:
            records.append(Facts.of("hardware", self._describe_hardware(devices)))
        if self._stats.software:
            records.append(Facts.of("software", _describe_software()))
        return records

    def _read_memory(self, devices: list[Device]) -> dict[str, float]:
        host = psutil.virtual_memory()
        values: dict[str, float] = {
            "memory/process": self._process.memory_info().rss,
            "memory_limit/process": self._process_limit_bytes,
            "memory/host": host.total - host.available,
            "memory_limit/host": host.total,
        }
        if self._container_limit:
            container_bytes = self._container_limit.read_used_bytes()
            if container_bytes is not None:
                values["memory/container"] = container_bytes
                values["memory_limit/container"] = self._container_limit.size_bytes
        child_bytes = self._child_memory.read()
        if child_bytes is not None:
            values["memory/children"] = child_bytes
            values["memory_limit/children"] = self._process_limit_bytes
        for device in devices:
            values[f"memory/device{device.number}"] = device.reserved_bytes
            values[f"memory_limit/device{device.number}"] = device.total_bytes
        return values

    def _read_load(self, devices: list[Device]) -> dict[str, float]:
        """Return the loads since the last call, from 0 to 1.

        The process's load is relative to the CPUs that it may use, and the host's load to all its CPUs.
        """
        values = {
            f"load/device{device.number}": device.utilization
            for device in devices
            if device.utilization is not None
        }
        current = _read_cpu_times()
        last = self._last_cpu_times
        if last is not None:
            wall_seconds = current.wall - last.wall
            host_seconds = current.host_total - last.host_total
            if wall_seconds < _MIN_LOAD_INTERVAL_SECONDS or host_seconds <= 0:
                return values
            process_load = (current.process - last.process) / wall_seconds / self._count_usable_cpus()
            host_load = 1 - (current.host_idle - last.host_idle) / host_seconds
            values["load/process"] = min(process_load, 1.0)
            values["load/host"] = min(max(host_load, 0.0), 1.0)
        self._last_cpu_times = current
        return values

    def _count_usable_cpus(self) -> float:
        """Return how many CPUs this process may use. A container's quota can be a fraction."""
        cpus = os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            cpus = len(os.sched_getaffinity(0))
        return cpus if self._cpu_quota is None else min(cpus, self._cpu_quota)

    def _describe_hardware(self, devices: list[Device]) -> dict[str, object]:
        return {
            "processors": math.ceil(self._count_usable_cpus()),
            "process_memory": self._process_limit_bytes,
            "host_memory": psutil.virtual_memory().total,
            "devices": [
                {"number": device.number, "name": device.name, "memory": device.total_bytes}
                for device in devices
            ],
        }


class _ChildMemorySampler:
    """Reads the memory of the processes that `multiprocessing` has started, such as a loader's workers."""

    def __init__(self) -> None:
        self._used_bytes: int | None = None
        self._next_read_at = 0.0

    def read(self) -> int | None:
        """Return the bytes that the children do not share with the job, or None if it never had a child.

        The system walks through all pages of a child for this, so large children are read less often.
        """
        child_ids = internals.child_process_ids()
        if not child_ids and self._used_bytes is None:
            return None
        if time.monotonic() < self._next_read_at:
            return self._used_bytes
        cpu_seconds_before = time.thread_time()
        self._used_bytes = 0
        for child_id in child_ids:
            with suppress(psutil.Error):  # The child has ended, or the system denies access.
                self._used_bytes += psutil.Process(child_id).memory_full_info().uss
        cost_seconds = time.thread_time() - cpu_seconds_before
        self._next_read_at = time.monotonic() + cost_seconds / _CHILD_MEMORY_TIME_FRACTION
        return self._used_bytes


class _GarbageCollectionTimer:
    """Counts and times the garbage collections of every generation, in total since the attempt began."""

    def __init__(self) -> None:
        self._counts = [0] * _GC_GENERATIONS
        self._seconds = [0.0] * _GC_GENERATIONS
        self._started_at: float | None = None
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._started_at = time.perf_counter()
        elif self._started_at is not None:
            self._counts[info["generation"]] += 1
            self._seconds[info["generation"]] += time.perf_counter() - self._started_at

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for generation, count in enumerate(self._counts):
            values[f"gc_count/generation{generation}"] = count
        for generation, seconds in enumerate(self._seconds):
            values[f"gc_seconds/generation{generation}"] = seconds
        return values

    def close(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)


def _read_cpu_times() -> _CpuTimes:
    host = psutil.cpu_times()
    # Linux counts the time of virtual machines twice: in these two fields, and as user time.
    virtual_machine_seconds = getattr(host, "guest", 0) + getattr(host, "guest_nice", 0)
    return _CpuTimes(
        wall=time.monotonic(),
        process=time.process_time(),
        host_total=sum(host) - virtual_machine_seconds,
        host_idle=host.idle + getattr(host, "iowait", 0),
    )


def _describe_software() -> dict[str, object]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "operating_system": f"{platform.system()} {platform.release()}",
        "host": socket.gethostname(),
        "architecture": platform.machine(),
        "runtime": platform.python_implementation(),
        "runtime_version": platform.python_version(),
        "libraries": {name: str(version) for name, version in versions.items() if version},
    }
