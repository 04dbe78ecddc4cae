"""The corpus. A row gives one case for each part, with different networks, sizes, optimizers and seeds.

The rules were tuned on the first part only.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.corpus import changes as c
from benchmarks.corpus.jobs import Adversarial, Job
from benchmarks.corpus.nets import Shape

PARTS = ("tuning", "held-out")
Change = Callable[[Job, int], c.Truth | None]

# The change, then for each part a family, an optimizer and perhaps a schedule.
_ROWS: list[tuple[Change, str, str]] = [
    (c.plain, "mlp adam", "mlp rmsprop"),
    (c.plain, "mlp momentum stairs", "mlp sgd restarts"),
    (c.plain, "mlp adamw restarts", "mlp adagrad"),
    (c.plain, "cnn adam", "cnn adamw triangle"),
    (c.plain, "cnn momentum cosine", "cnn adam stairs"),
    (c.plain, "resnet momentum triangle", "resnet adam cosine"),
    (c.plain, "resnet adamw", "resnet sgd"),
    (c.plain, "rnn adamw", "rnn rmsprop"),
    (c.plain, "rnn momentum", "rnn adamw cosine"),
    (c.plain, "transformer adamw cosine", "transformer adam triangle"),
    (c.plain, "transformer sgd", "transformer adagrad"),
    (c.plain, "autoencoder adam", "autoencoder adamw stairs"),
    (c.plain, "autoencoder rmsprop cosine", "autoencoder momentum"),
    (c.plain, "gan adam", "gan rmsprop"),
    (c.plain, "gan adamw", "gan adam"),
    (c.plain, "gated adam", "gated momentum"),
    (c.plain, "stream momentum cosine", "stream adamw"),
    (c.plain, "experts adamw", "experts adam"),
    (c.tanh, "mlp adamw", "cnn adamw"),
    (c.zero_biases_and_head, "mlp adam", "resnet adamw"),
    (c.lora, "transformer adamw", "mlp adam cosine"),
    (c.large_embedding, "rnn adam", "transformer adamw"),
    (c.loss_scaler, "mlp adam", "mlp momentum"),
    (c.fine_tuning, "transformer adamw", "cnn adam"),
    (c.converged, "mlp momentum", "mlp adam"),
    (c.resumed, "cnn adam cosine", "rnn adamw"),
    (c.negative_loss, "autoencoder adam", "autoencoder adamw"),
    (c.reinforce, "mlp adamw", "cnn adam"),
    (c.small_batches, "mlp adam", "mlp rmsprop"),
    (c.clipped, "rnn sgd", "transformer momentum"),
    (c.raw_counts, "mlp adam", "cnn adam"),
    (c.long_run, "mlp adamw", "mlp momentum"),
    (c.rate_jump, "mlp momentum", "cnn momentum"),
    (c.rate_jump, "cnn adamw", "mlp adam"),
    (c.rate_jump, "transformer momentum", "rnn momentum"),
    (c.rate_jump, "autoencoder adam", "autoencoder rmsprop"),
    (c.flipped_sign, "mlp momentum", "cnn adamw"),
    (c.bad_batch, "cnn adam", "autoencoder momentum"),
    (c.overflowing_layer, "mlp adam", "rnn adam"),
    (c.root_of_negative, "autoencoder adam", "cnn sgd"),
    (c.wild_batch, "mlp adamw", "cnn adamw"),
    (c.shuffled_labels, "mlp adam", "rnn adamw"),
    (c.deep_sigmoid, "mlp adam", "cnn adam"),
    (c.deep_sigmoid, "cnn sgd", "mlp momentum"),
    (c.deep_without_skips, "mlp momentum", "autoencoder sgd"),
    (c.large_init, "mlp momentum", "cnn sgd"),
    (c.large_init, "cnn adam", "autoencoder adam"),
    (c.chaotic_init, "mlp adam", "mlp rmsprop"),
    (c.rate_too_high, "mlp adam", "transformer adam"),
    (c.rate_too_high, "rnn adamw", "cnn rmsprop"),
    (c.rate_too_low, "mlp sgd", "cnn adam"),
    (c.rate_too_low, "transformer adam", "rnn adamw"),
    (c.left_out_of_optimizer, "cnn momentum", "transformer adamw"),
    (c.left_out_of_optimizer, "gan adam", "gan rmsprop"),
    (c.detached, "rnn adam", "resnet momentum"),
    (c.bfloat16_weights, "stream adam", "transformer adam"),
    (c.schedule_runs_out, "mlp adam", "rnn momentum"),
    (c.negative_bias, "mlp adam", "cnn momentum"),
    (c.negative_bias, "gan adam", "autoencoder adamw"),
    (c.saturated_tanh, "mlp sgd", "autoencoder adam"),
    (c.constant_batches, "cnn adam", "transformer adam"),
    (c.averaged_over_batch, "autoencoder adam", "mlp momentum"),
    (c.pixels_to_255, "mlp momentum", "cnn adam"),
    (c.pixels_scaled_twice, "cnn adam", "mlp momentum"),
    (c.endless_overflow, "mlp adam", "autoencoder adamw"),
    (c.few_noisy_examples, "mlp adamw", "cnn adamw"),
    (c.leak, "mlp adam", "autoencoder sgd"),
]


class Case(NamedTuple):
    name: str
    change: Change
    recipe: list[str]
    seed: int

    def train(self, store: Path) -> c.Truth | None:
        """Under the default settings, into a session of this case's name. None if it is healthy."""
        torch.manual_seed(self.seed)
        family, optimizer, schedule = [*self.recipe, "constant"][:3]
        smooth = family == "transformer" and self.seed % 2
        shape = Shape((48, 64, 80)[self.seed % 3], 2 + self.seed // 3 % 2, nn.GELU if smooth else nn.ReLU)
        job = (Adversarial if family == "gan" else Job)(family, shape, optimizer, schedule)
        truth = self.change(job, 110 + self.seed % 83)
        job.run(store, self.name)
        return truth


def list_cases(part: str, seed: int = 0) -> list[Case]:
    cases = []
    for change, *recipes in _ROWS:
        recipe = recipes[PARTS.index(part)].split()
        name = "-".join([change.__name__, *recipe])
        cases.append(Case(name, change, recipe, zlib.crc32(f"{part} {name} {seed}".encode())))
    return cases
