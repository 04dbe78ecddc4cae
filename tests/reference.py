"""The statistics, computed the slow and obvious way. Shares no code with the package."""

import math

import numpy as np
import pytest
import torch

from tests.helpers import rows


def as_float64(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().cpu().to_dense().resolve_conj()
        tensor = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()
    return np.array(np.abs(tensor.astype(np.complex128)) if np.iscomplexobj(tensor) else tensor, np.float64)


def statistics(tensor):
    values = as_float64(tensor).ravel()
    finite = values[np.isfinite(values)]
    result = {"count": values.size, "zeros": int((values == 0).sum()), "nonfinite": values.size - finite.size}
    result |= dict.fromkeys(["mean", "stdev", "mean_magnitude", "min", "max"], math.nan)
    if finite.size:
        unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)  # Exact, and keeps the squares in range.
        scaled = finite / unit
        result |= {"min": finite.min(), "max": finite.max(), "mean": math.fsum(scaled) / finite.size * unit}
        result["mean_magnitude"] = math.fsum(np.abs(scaled)) / finite.size * unit
        if finite.size > 1:
            result["stdev"] = float(np.std(scaled - scaled[0], ddof=1)) * unit
    return result


def assert_statistics(found, tensor, what="", tolerance=2e-5, rounding=0):
    """`rounding` is the relative error of the elements themselves."""
    expected = statistics(tensor)
    for name in ("count", "zeros", "nonfinite"):
        assert found[name] == expected[name], (what, name)
    for name in ("mean", "stdev", "mean_magnitude", "min", "max"):
        # The stdev must be right by its own size, even where the mean dwarfs it.
        scale = 0 if math.isnan(expected[name]) else expected["mean_magnitude"]
        margin = scale * (rounding if name == "stdev" else tolerance)
        wanted = pytest.approx(expected[name], rel=tolerance, abs=margin, nan_ok=True)
        assert found[name] == wanted, (what, name)


def assert_histogram(edges, counts, tensor, what=""):
    values = as_float64(tensor).ravel()
    values = values[np.isfinite(values)]
    assert (np.diff(edges) > 0).all(), what
    if values.max() / 2 - values.min() / 2 > 1e-9 * np.abs(values).max():
        assert (edges[0], edges[-1]) == (values.min(), values.max()), what
        assert np.diff(edges / 2) == pytest.approx((edges[-1] / 2 - edges[0] / 2) / len(counts), rel=1e-4)
    assert counts.tolist() == np.histogram(values, edges)[0].tolist(), what
    assert counts.sum() == values.size, what


class Recording:
    """Copies of every tensor of a plain training step, taken with ordinary module hooks."""

    def __init__(self, model):
        self.model = model
        self.tensors = {}  # By step, kind and name.
        self.step = 0
        self._calls = {}
        model.register_forward_pre_hook(self._on_input)
        for name, module in model.named_modules():
            if not any(module.children()):
                module.register_forward_hook(lambda _, __, output, name=name: self._on_output(name, output))

    def _on_input(self, module, inputs):
        self._calls = {}
        self._keep("activations", "input", inputs[0])

    def _on_output(self, name, output):
        self._calls[name] = count = self._calls.get(name, 0) + 1
        self._keep("activations", name if count == 1 else f"{name}#{count}", output)

    def _keep(self, kind, name, tensor):
        if tensor.is_floating_point() and self.model.training:
            self.tensors.setdefault((self.step, kind, name), []).append(as_float64(tensor))

    def take_step(self, optimizer):
        parameters = dict(self.model.named_parameters())
        before = {name: as_float64(parameter) for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                self._keep("gradients", name, parameter.grad)
        optimizer.step()
        for name, parameter in parameters.items():
            self._keep("parameters", name, parameter)
            if parameter.requires_grad:
                self._keep("updates", name, torch.from_numpy(before[name] - as_float64(parameter)))
        self.step += 1

    def assert_matches(self, reader, session, steps):
        """Every tensor of these steps is stored, nothing else is, and every number agrees."""
        stored = {(row["step"], row["kind"], row["name"]): row for row in rows(reader.tensors(session))}
        expected = {key: parts for key, parts in self.tensors.items() if key[0] in steps}
        assert {key for key in stored if key[0] in steps} == set(expected)
        for key, parts in expected.items():
            step, kind, name = key
            rounding = 2**-23 if kind == "updates" else 0  # Old minus new is taken in float32.
            assert_statistics(stored[key], np.concatenate(parts), key, rounding=rounding)
            edges, counts, _ = reader.histogram(session, kind, name, step)
            if kind == "updates":  # The difference is rounded to float32, which can move it across an edge.
                assert np.abs(counts - np.histogram(parts[0].clip(edges[0], edges[-1]), edges)[0]).max() <= 2
                size = np.abs(self.tensors[step, "parameters", name][0]).mean()
                ratio = np.abs(parts[0]).mean() / size if size else math.nan
                assert stored[key]["ratio"] == pytest.approx(ratio, rel=2e-5, nan_ok=True), key
            else:
                assert_histogram(edges, counts, parts[0], key)
