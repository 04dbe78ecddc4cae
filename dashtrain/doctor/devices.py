"""Checks PyTorch, and chooses the device for the other checks."""

import shutil
from importlib.util import find_spec
from typing import Any

from dashtrain.doctor.results import Result

_DEVICE_TYPES = ("cpu", "cuda", "mps")


def check_torch(wanted: str | None) -> Result:
    """Compute on the wanted device, or else on the best one. The result names it if it works."""
    if find_spec("torch") is None:
        if wanted:
            return Result("failed", "It is not installed, but --device needs it.", "Run: pip install torch")
        return Result("skipped", "It is not installed. The dashboard and other frameworks do not need it.")
    try:
        import torch
    except Exception as error:  # A missing library of CUDA raises an OSError, for example.
        return Result("failed", f"It cannot be imported: {error}", "Install torch again.")
    from dashtrain.capture.arguments import OLDEST_TORCH, is_torch_supported

    version = f"torch {torch.__version__}"
    if not is_torch_supported():
        oldest = ".".join(map(str, OLDEST_TORCH))
        return Result("failed", f"{version} is too old.", f"Install torch {oldest} or later.")
    name = wanted or _choose_device(torch)
    if name.partition(":")[0] not in _DEVICE_TYPES:
        return Result(
            "failed", f"There is no check for {name}.", "Pass cpu, cuda, cuda:1 or mps to --device."
        )
    try:
        device = torch.ones(1, device=name).sum().device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"{version} cannot compute on {name}: {str(error).partition(chr(10))[0]}"
        return Result("failed", cause, "Check the driver and the build of torch, or pass another --device.")

    detail = f"{version} computes on {_describe(torch, device)}."
    if device.type != "cpu":
        return Result("ok", detail, device=str(device))
    if wanted is None and shutil.which("nvidia-smi"):
        cure = "To use a GPU, check CUDA_VISIBLE_DEVICES, the driver, and that torch is built for CUDA."
        return Result(
            "warning", f"{detail} NVIDIA's driver is there, but torch sees no GPU.", cure, device="cpu"
        )
    return Result("ok", detail, device="cpu")


def _choose_device(torch: Any) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _describe(torch: Any, device: Any) -> str:
    if device.type == "cpu":
        return f"the CPU ({torch.backends.cpu.get_cpu_capability()})"
    if device.type == "mps":
        return "an Apple GPU (mps)"
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return (
        f"{device} of {torch.cuda.device_count()} ({gpu.name}, capability {gpu.major}.{gpu.minor}, "
        f"{gpu.total_memory / 2**30:.0f} GiB, {runtime})"
    )
