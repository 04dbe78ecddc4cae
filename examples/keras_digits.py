"""Keras 3. The torch back end also gives gradients and activations; set KERAS_BACKEND to try another."""

import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
from sklearn.datasets import load_digits

from dashtrain.integrations.keras import DashtrainCallback

pixels, labels = load_digits(return_X_y=True)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
images = pixels.reshape(-1, 8, 8, 1) / 16
model.fit(images, labels, epochs=5, validation_split=0.2, callbacks=[DashtrainCallback(name="keras")])
