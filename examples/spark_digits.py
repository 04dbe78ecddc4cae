"""Parameter averaging on Spark: each task trains a copy on its partition, and the driver takes the mean."""

import os
import sys

import numpy as np
from pyspark import SparkConf, SparkContext
from sklearn.datasets import load_digits

import dashtrain
from dashtrain.integrations.spark import TaskTimes

RATE, ROUNDS, PARTITIONS = 0.2, 24, 2


def train(weights, batches):
    weights, seen, loss = dict(weights), 0, 0.0
    for x, wanted in batches:
        hidden = np.tanh(x @ weights["hidden/weight"])
        chances = np.exp(hidden @ weights["output/weight"])
        chances /= chances.sum(1, keepdims=True)
        error = (chances - wanted) / len(x)
        back = error @ weights["output/weight"].T * (1 - hidden**2)
        weights["hidden/weight"] = weights["hidden/weight"] - RATE * x.T @ back
        weights["output/weight"] = weights["output/weight"] - RATE * hidden.T @ error
        seen, loss = seen + len(x), loss - np.log((chances * wanted).sum(1)).sum()
    yield weights, seen, loss


random = np.random.default_rng(0)
pixels, labels = load_digits(return_X_y=True)
weights = {
    "hidden/weight": random.normal(0, 0.15, (64, 32)),
    "output/weight": random.normal(0, 0.15, (32, 10)),
}
os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # Tasks import dashtrain too.
on_this_machine = SparkConf().setMaster("local[2]").set("spark.ui.enabled", "false")
on_this_machine.set("spark.driver.host", "127.0.0.1").set("spark.ui.showConsoleProgress", "false")

with SparkContext(conf=on_this_machine) as spark, dashtrain.init(name="spark", worker="driver") as session:
    times = TaskTimes(session)
    with session.span("split"):
        parts = np.array_split(random.permutation(len(labels)), 14)
        batches = [(pixels[part] / 16, np.eye(10)[labels[part]]) for part in parts]
        data = spark.parallelize(batches, PARTITIONS).cache()
    with session.span("count"):
        examples = data.map(lambda batch: len(batch[0])).sum()

    for step in range(ROUNDS):
        with session.span("broadcast"):
            shared = spark.broadcast(weights)
        with session.span("map"):
            task = times.wrap(train, initial_model=lambda shared=shared: shared.value)
            results = data.mapPartitions(task).collect()
        with session.span("aggregate"):
            mean = {name: sum(each[name] * seen for each, seen, _ in results) / examples for name in weights}
        with session.span("parameter update"):
            updates, weights = {name: weights[name] - mean[name] for name in weights}, mean
            shared.destroy()
        session.report(step, parameters=weights, updates=updates, learning_rates=RATE, examples=examples)
        session.log(loss=sum(loss for *_, loss in results) / examples, step=step)

print(f"{len(times.stats['WorkerFlatMapTotalTimeMs'])} tasks")
