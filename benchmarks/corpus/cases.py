"""The corpus. A row gives one case for each part, with different networks, sizes, optimizers and seeds.

The rules were never run on the last part while they were being changed. Keep it so: after looking at its
misses, give it new rows.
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

PARTS = ("tuning", "more-tuning", "held-out")
Change = Callable[[Job, int], c.Truth | None]

# The change, then for each part a family, an optimizer and perhaps a schedule.
_ROWS: list[tuple[Change, str, str, str]] = [
    (c.plain, "mlp adam", "mlp rmsprop", "mlp momentum"),
    (c.plain, "mlp momentum stairs", "mlp sgd restarts", "mlp adamw triangle"),
    (c.plain, "mlp adamw restarts", "mlp adagrad", "mlp rmsprop stairs"),
    (c.plain, "cnn adam", "cnn adamw triangle", "cnn rmsprop"),
    (c.plain, "cnn momentum cosine", "cnn adam stairs", "cnn sgd restarts"),
    (c.plain, "resnet momentum triangle", "resnet adam cosine", "resnet adagrad"),
    (c.plain, "resnet adamw", "resnet sgd", "resnet adam restarts"),
    (c.plain, "rnn adamw", "rnn rmsprop", "rnn adam triangle"),
    (c.plain, "rnn momentum", "rnn adamw cosine", "rnn adagrad"),
    (c.plain, "transformer adamw cosine", "transformer adam triangle", "transformer rmsprop stairs"),
    (c.plain, "transformer sgd", "transformer adagrad", "transformer momentum cosine"),
    (c.plain, "autoencoder adam", "autoencoder adamw stairs", "autoencoder adagrad"),
    (c.plain, "autoencoder rmsprop cosine", "autoencoder momentum", "autoencoder sgd triangle"),
    (c.plain, "gan adam", "gan rmsprop", "gan adagrad"),
    (c.plain, "gan adamw", "gan adam", "gan sgd"),
    (c.plain, "gated adam", "gated momentum", "gated adamw cosine"),
    (c.plain, "stream momentum cosine", "stream adamw", "stream adam"),
    (c.plain, "experts adamw", "experts adam", "experts momentum"),
    (c.tanh, "mlp adamw", "cnn adamw", "autoencoder adam"),
    (c.zero_biases_and_head, "mlp adam", "resnet adamw", "cnn momentum"),
    (c.lora, "transformer adamw", "mlp adam cosine", "autoencoder adamw"),
    (c.large_embedding, "rnn adam", "transformer adamw", "transformer adam"),
    (c.loss_scaler, "mlp adam", "mlp momentum", "mlp adamw"),
    (c.fine_tuning, "transformer adamw", "cnn adam", "resnet adam"),
    (c.converged, "mlp momentum", "mlp adam", "cnn adam"),
    (c.resumed, "cnn adam cosine", "rnn adamw", "transformer adam stairs"),
    (c.negative_loss, "autoencoder adam", "autoencoder adamw", "autoencoder rmsprop"),
    (c.reinforce, "mlp adamw", "cnn adam", "mlp adam"),
    (c.small_batches, "mlp adam", "mlp rmsprop", "mlp adamw"),
    (c.clipped, "rnn sgd", "transformer momentum", "cnn momentum"),
    (c.raw_counts, "mlp adam", "cnn adam", "resnet adam"),
    (c.long_run, "mlp adamw", "mlp momentum", "autoencoder adam"),
    (c.rate_jump, "mlp momentum", "cnn momentum", "mlp sgd"),
    (c.rate_jump, "cnn adamw", "mlp adam", "cnn adam"),
    (c.rate_jump, "transformer momentum", "rnn momentum", "rnn adamw"),
    (c.rate_jump, "autoencoder adam", "autoencoder rmsprop", "autoencoder adamw"),
    (c.flipped_sign, "mlp momentum", "cnn adamw", "autoencoder adam"),
    (c.bad_batch, "cnn adam", "autoencoder momentum", "mlp rmsprop"),
    (c.overflowing_layer, "mlp adam", "rnn adam", "mlp adamw"),
    (c.root_of_negative, "autoencoder adam", "cnn sgd", "mlp momentum"),
    (c.wild_batch, "mlp adamw", "cnn adamw", "resnet adam"),
    (c.shuffled_labels, "mlp adam", "rnn adamw", "cnn momentum"),
    (c.deep_sigmoid, "mlp adam", "cnn adam", "autoencoder adam"),
    (c.deep_sigmoid, "cnn sgd", "mlp momentum", "mlp sgd"),
    (c.deep_without_skips, "mlp momentum", "autoencoder sgd", "cnn momentum"),
    (c.large_init, "mlp momentum", "cnn sgd", "autoencoder momentum"),
    (c.large_init, "cnn adam", "autoencoder adam", "mlp adamw"),
    (c.chaotic_init, "mlp adam", "mlp rmsprop", "cnn adam"),
    (c.rate_too_high, "mlp adam", "transformer adam", "cnn adamw"),
    (c.rate_too_high, "rnn adamw", "cnn rmsprop", "autoencoder adam"),
    (c.rate_too_low, "mlp sgd", "cnn adam", "autoencoder rmsprop"),
    (c.rate_too_low, "transformer adam", "rnn adamw", "transformer momentum"),
    (c.left_out_of_optimizer, "cnn momentum", "transformer adamw", "mlp rmsprop"),
    (c.left_out_of_optimizer, "gan adam", "gan rmsprop", "gan adamw"),
    (c.detached, "rnn adam", "resnet momentum", "transformer adam"),
    (c.bfloat16_weights, "stream adam", "transformer adam", "gated adam"),
    (c.schedule_runs_out, "mlp adam", "rnn momentum", "cnn adamw"),
    (c.negative_bias, "mlp adam", "cnn momentum", "mlp sgd"),
    (c.negative_bias, "gan adam", "autoencoder adamw", "autoencoder adam"),
    (c.saturated_tanh, "mlp sgd", "autoencoder adam", "cnn adam"),
    (c.constant_batches, "cnn adam", "transformer adam", "mlp adamw"),
    (c.averaged_over_batch, "autoencoder adam", "mlp momentum", "cnn adam"),
    (c.pixels_to_255, "mlp momentum", "cnn adam", "autoencoder adam"),
    (c.pixels_scaled_twice, "cnn adam", "mlp momentum", "autoencoder adam"),
    (c.endless_overflow, "mlp adam", "autoencoder adamw", "mlp momentum"),
    (c.few_noisy_examples, "mlp adamw", "cnn adamw", "mlp adam"),
    (c.leak, "mlp adam", "autoencoder sgd", "cnn momentum"),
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
