"""No framework at all: hand arrays to `Session.report`, then read the numbers back."""

import numpy as np
from sklearn.datasets import load_digits

import dashtrain

RATE = 0.3
random = np.random.default_rng(0)
pixels, labels = load_digits(return_X_y=True)
weights = {
    "hidden/weight": random.normal(0, 0.15, (64, 32)),
    "output/weight": random.normal(0, 0.15, (32, 10)),
}

with dashtrain.init(name="numpy", config={"rate": RATE}) as session:
    for step in range(200):
        batch = random.integers(len(labels), size=32)
        x, wanted = pixels[batch] / 16, np.eye(10)[labels[batch]]
        hidden = np.tanh(x @ weights["hidden/weight"])
        logits = hidden @ weights["output/weight"]
        chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        error = (chances - wanted) / len(x)
        gradients = {
            "hidden/weight": x.T @ (error @ weights["output/weight"].T * (1 - hidden**2)),
            "output/weight": hidden.T @ error,
        }
        updates = {name: RATE * gradient for name, gradient in gradients.items()}
        weights = {name: weight - updates[name] for name, weight in weights.items()}

        session.log(loss=-np.log((chances * wanted).sum(1)).mean(), step=step)
        if session.due(step):
            session.report(
                step,
                parameters=weights,
                gradients=gradients,
                updates=updates,
                activations={"input": x, "hidden": hidden, "output": logits},
                learning_rates=RATE,
                examples=len(x),
            )

updates = dashtrain.read().tensors(session.id, "updates")
for name in weights:
    print(f"{name}: median update ratio {np.median(updates['ratio'][updates['name'] == name]):.2g}")
