"""Keras 3, on any back end: `model.fit(..., callbacks=[DashtrainCallback()])`."""

from dashtrain.integrations.keras.callback import DashtrainCallback

__all__ = ["DashtrainCallback"]
