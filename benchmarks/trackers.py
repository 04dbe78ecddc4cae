"""dashtrain and its peers behind one interface. Each is called as its own manual says, and runs offline."""

import contextlib
import io
import os
from pathlib import Path
from typing import Any

import dashtrain


class Tracker:
    """`flush` returns when what was logged is on disk, where the tracker can say so; `close` always does."""

    def scalars(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def histograms(self, step: int, model: Any) -> None:
        """Of all parameters and gradients."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Dashtrain(Tracker):
    def __init__(self, folder: Path) -> None:
        self.session = dashtrain.init(store=folder / "store.db")

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self.session.log(values, step=step)

    def histograms(self, step: int, model: Any) -> None:
        parameters = dict(model.named_parameters())
        gradients = {name: each.grad for name, each in parameters.items()}
        self.session.report(step, parameters=parameters, gradients=gradients)
        self.session.flush()

    def close(self) -> None:
        self.session.finish()


class TensorBoard(Tracker):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def histograms(self, step: int, model: Any) -> None:
        for name, parameter in model.named_parameters():
            self.writer.add_histogram(name, parameter, step)
            self.writer.add_histogram(f"{name}.grad", parameter.grad, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Trackio(Tracker):
    def __init__(self, folder: Path) -> None:
        import trackio

        self.trackio = trackio
        with contextlib.redirect_stdout(io.StringIO()):
            trackio.init(project=folder.name)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self.trackio.log(values, step=step)

    def histograms(self, step: int, model: Any) -> None:
        found = {}
        for name, parameter in model.named_parameters():
            found[name] = self.trackio.Histogram(parameter.detach().numpy())
            found[f"{name}.grad"] = self.trackio.Histogram(parameter.grad.numpy())
        self.trackio.log(found, step=step)

    def close(self) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self.trackio.finish()


class Aim(Tracker):
    def __init__(self, folder: Path) -> None:
        import aim

        self.run = aim.Run(repo=str(folder), system_tracking_interval=None, capture_terminal_logs=False)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.run.track(value, name, step)

    def histograms(self, step: int, model: Any) -> None:
        from aim.pytorch import track_gradients_dists, track_params_dists

        track_params_dists(model, self.run)
        track_gradients_dists(model, self.run)

    def close(self) -> None:
        self.run.close()


class Wandb(Tracker):
    """The work of its separate service process is not counted."""

    def __init__(self, folder: Path) -> None:
        os.environ["WANDB_MODE"] = "offline"
        import wandb

        self.run = wandb.init(dir=folder)

    def histograms(self, step: int, model: Any) -> None:
        # What the hooks of `wandb.watch(log="all")` call, without the forward and backward passes around it.
        for name, parameter in model.named_parameters():
            self.run._torch.log_tensor_stats(parameter.data, f"parameters/{name}")
            self.run._torch.log_tensor_stats(parameter.grad.data, f"gradients/{name}")
        self.run.log({})

    def close(self) -> None:
        self.run.finish()


def opened(kind: Any, folder: Path) -> Tracker:
    folder.mkdir()
    tracker: Tracker = kind(folder)
    return tracker
