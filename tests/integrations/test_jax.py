from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dashtrain
from tests.helpers import finished, logged, one
from tests.reference import assert_statistics


class Head(NamedTuple):
    kernel: jax.Array
    bias: jax.Array


def test_a_jax_tree_gives_layers_by_its_paths_and_true_numbers():
    keys = jax.random.split(jax.random.key(0), 12)
    body = {f"Dense_{i}": {"kernel": jax.random.normal(keys[i], (3, 3))} for i in range(11)}
    old = {"body": body, "head": [Head(jax.random.normal(keys[11], (3, 2), jnp.bfloat16), jnp.zeros(2))]}
    loss, gradients = jax.jit(
        jax.value_and_grad(lambda tree: sum(jnp.sin(x).sum() for x in jax.tree.leaves(tree)))
    )(old)

    session = dashtrain.init()
    session.log(loss=loss, step=jnp.array(3))
    session.report(3, parameters=old, gradients=gradients, learning_rates=jnp.float32(0.5))
    assert logged(session) == {3: float(loss)}
    reader = finished(session)
    tensors = reader.tensors(session.id, "gradients")
    assert tensors["layer"].tolist() == [*(f"body/Dense_{i}" for i in range(11)), "head/0", "head/0"]
    assert_statistics(
        one(tensors, name="body/Dense_10/kernel"), np.asarray(gradients["body"]["Dense_10"]["kernel"])
    )
    assert_statistics(one(tensors, name="head/0/kernel"), np.asarray(gradients["head"][0].kernel, np.float32))
    assert [group.name for group in reader.graph(session.id).groups] == ["body", "head"]
    assert set(reader.learning_rates(session.id)["value"]) == {0.5}
