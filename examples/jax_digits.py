"""JAX: `Session.report` takes the trees as they are, and their paths become the layers."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import dashtrain

RATE, BATCH = 0.3, 64


def loss_of(parameters: dict, x: jax.Array, y: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(x @ parameters["hidden"]["kernel"] + parameters["hidden"]["bias"])
    logits = hidden @ parameters["output"]["kernel"] + parameters["output"]["bias"]
    return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean()


@jax.jit
def train(parameters: dict, x: jax.Array, y: jax.Array) -> tuple:
    loss, gradients = jax.value_and_grad(loss_of)(parameters, x, y)
    return loss, gradients, jax.tree.map(lambda old, gradient: old - RATE * gradient, parameters, gradients)


pixels, labels = load_digits(return_X_y=True)
parameters = {
    name: {"kernel": jax.random.normal(jax.random.key(size), (64, size)) / 8, "bias": jnp.zeros(size)}
    for name, size in (("hidden", 64), ("output", 10))
}
with dashtrain.init(name="jax") as session:
    for step in range(300):
        rows = slice(start := step * BATCH % (len(labels) - BATCH), start + BATCH)
        old = parameters
        loss, gradients, parameters = train(old, pixels[rows] / 16, labels[rows])
        session.log(loss=loss, step=step)
        if session.due(step):
            updates = jax.tree.map(jnp.subtract, old, parameters)
            session.report(
                step,
                parameters=parameters,
                gradients=gradients,
                updates=updates,
                learning_rates=RATE,
                examples=BATCH,
            )
