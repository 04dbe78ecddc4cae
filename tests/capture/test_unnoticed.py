"""The model must not notice that it is watched."""

import copy
import gc
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dashtrain
from dashtrain.errors import DashtrainWarning
from tests.helpers import EVERY_STEP, eventually, finished, logged, one, rows, run_script
from tests.reference import Recording, assert_statistics
from tests.training import mlp, module, train, watched


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def random_job(seed):
    """A model, its optimizer, an input's shape and a number of micro-batches."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    is_convolutional, width = choose.random() < 0.4, choose.randint(2, 6)
    shared = nn.Tanh()

    def layer():
        dense = nn.Conv1d(width, width, 3, padding=1) if is_convolutional else nn.Linear(width, width)
        norm = nn.BatchNorm1d(width) if choose.random() < 0.5 else nn.GroupNorm(1, width)
        after = choose.choice([nn.ReLU(inplace=True), nn.GELU(), nn.Sigmoid(), nn.Dropout(0.3), norm, shared])
        return choose.choice([nn.Sequential, Residual])(dense.requires_grad_(choose.random() < 0.85), after)

    model = nn.Sequential(*(layer() for _ in range(choose.randint(1, 4))), nn.Flatten(), nn.LazyLinear(2))
    shape = (choose.randint(3, 6), width, 5) if is_convolutional else (choose.randint(3, 6), width)
    dtype = choose.choice([torch.float32, torch.float64])
    model.to(dtype)(torch.zeros(shape, dtype=dtype))
    kind, options = choose.choice(
        [
            (
                torch.optim.SGD,
                {"momentum": 0.9, "nesterov": True, "foreach": True},
            ),  # It overwrites gradients.
            (torch.optim.AdamW, {"fused": True}),
            (torch.optim.Adam, {"amsgrad": True}),
            (torch.optim.RMSprop, {"weight_decay": 0.1}),
        ]
    )
    return model, kind(model.parameters(), lr=0.01, **options), shape, choose.randint(1, 3)


def run_job(seed, steps, watch):
    model, optimizer, shape, micro_batches = random_job(seed)
    random.seed(seed)
    np.random.seed(seed)
    reference = Recording(model)
    session = dashtrain.watch(model, optimizer, stats=dashtrain.StatsConfig(every=3)) if watch else None
    for _ in range(steps):
        for _ in range(micro_batches):
            loss = model(torch.randn(shape, dtype=model[-1].weight.dtype)).square().mean()
            loss.backward()
            if session:
                session.log(loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        reference.take_step(optimizer)
        optimizer.zero_grad()
        model.eval()(torch.ones(shape, dtype=model[-1].weight.dtype))
        model.train()
    if session:
        reference.assert_matches(finished(session), session.id, range(0, steps, 3))
    state = [
        *model.state_dict().values(),
        *(tensor for entry in optimizer.state.values() for tensor in entry.values()),
    ]
    return (
        [tensor.numpy().tobytes() for tensor in (*state, torch.get_rng_state())],
        random.random(),
        np.random.rand(),
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_models_train_bit_identically_and_match_the_reference(seed):
    steps = 20 if seed < 3 else 4
    assert run_job(seed, steps, watch=True) == run_job(seed, steps, watch=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 1], ids=["on a report step", "between reports"])
def test_a_saved_model_loads_without_dashtrain(steps, tmp_path):
    model, optimizer, _ = watched(stats=dashtrain.StatsConfig(every=5))
    train(model, optimizer, steps=steps)
    torch.save({"model": model, "optimizer": optimizer}, tmp_path / "saved.pt")
    assert b"dashtrain" not in pickle.dumps([model, optimizer])
    load = """
        import sys, torch
        sys.modules["dashtrain"] = None
        print(len(torch.load(sys.argv[1], weights_only=False)))
    """
    assert run_script(load, tmp_path / "saved.pt")[0] == "2\n"


@pytest.mark.skipif(torch.__version__ < "2.5", reason="Selective checkpointing came with torch 2.5.")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("saved", ["addmm.default", "sum.dim_IntList", "mean.dim", "_to_copy.default"])
def test_selective_checkpointing_gives_the_same_gradients_and_true_activations(saved, dtype):
    name, overload = saved.split(".")
    operations = [getattr(getattr(torch.ops.aten, name), overload)]

    def block(self, x):
        hidden = self.act(self.first(x))
        return self.second(hidden * hidden.sum(0) - hidden.float().mean(0).to(dtype))

    def forward(self, x):
        contexts = lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts(operations)  # noqa: E731
        return checkpoint(self.block, x, use_reentrant=False, context_fn=contexts)

    gradients = []
    for watch in (False, True):
        torch.manual_seed(0)
        layers = {"first": nn.Linear(4, 4), "act": nn.GELU(), "second": nn.Linear(4, 4)}
        model = module(forward, block=module(block, **layers)).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        session = dashtrain.watch(model, optimizer) if watch else None
        output = model(torch.randn(6, 4, dtype=dtype))
        output.sum().backward()
        optimizer.step()
        gradients.append(layers["first"].weight.grad)
    assert torch.equal(*gradients)
    assert_statistics(one(finished(session).tensors(session.id), name="block.second"), output)


def test_a_mode_that_counts_operations_sees_none_of_ours():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    seen = []
    for watch in (False, True):
        model = mlp().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if watch:
            dashtrain.watch(model, optimizer, stats=EVERY_STEP)
        seen.append([])
        with Listing():
            train(lambda x, model=model: model(x.bfloat16()), optimizer, steps=2)
    assert seen[0] == seen[1]


def test_a_copy_of_the_model_adds_nothing():
    model, optimizer, session = watched()
    average = copy.deepcopy(model)
    average(torch.full((50, 4), 1e6)).sum().backward()
    train(model, optimizer)
    row = one(finished(session).tensors(session.id, "activations"), name="input")
    assert (row["count"], row["max"] < 10) == (32, True)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, torch.ones(2, 4))],
    ids=["script", "trace"],
)
@pytest.mark.parametrize("before", [True, False], ids=["before watch", "after watch"])
def test_scripted_and_traced_models_give_what_can_be_measured(convert, before):
    watched_model, optimizer, session = watched(convert(mlp()) if before else mlp())
    model = watched_model if before else convert(watched_model)
    train(model, optimizer, session, steps=2)
    torch.jit.save(model, io.BytesIO())
    reader = finished(session)
    for kind in ("parameters", "gradients", "updates"):
        report = rows(reader.tensors(session.id, kind), step=1)
        assert [(row["name"], row["layer"]) for row in report][::2] == [("0.weight", "0"), ("2.weight", "2")]
    assert set(reader.tensors(session.id, "activations")["name"]) == (
        {"input", "Sequential"} if before else set()
    )
    assert [vertex.name for vertex in reader.graph(session.id).vertices][-3:] == ["0", "1", "2"]


def hooks(model, optimizer):
    marked = sum(len(weight._post_accumulate_grad_hooks or ()) for weight in model.parameters())
    return len(nn.modules.module._global_forward_hooks), len(optimizer._optimizer_step_pre_hooks), marked


def test_watching_again_closes_the_earlier_session_and_leaves_one_set_of_hooks():
    model, optimizer, first = watched()
    once = hooks(model, optimizer)
    train(model, optimizer, first, steps=2)
    second = dashtrain.watch(model, optimizer, id=first.id, stats=EVERY_STEP)
    second.watch(model, optimizer)
    assert hooks(model, optimizer) == once
    train(model, optimizer, second)
    assert list(logged(second)) == [0, 1, 2]
    third = dashtrain.watch(model, optimizer)
    assert finished(third).sessions()["status"].tolist() == ["finished"] * 2
    assert hooks(model, optimizer) == (0, 0, 0)


@pytest.mark.parametrize("place", ["forward", "step"])
def test_ctrl_c_in_the_middle_of_a_step_leaves_recording_sound(place):
    interrupt = [False]

    def maybe(at):
        if at == place and interrupt[0]:
            interrupt[0] = False
            raise KeyboardInterrupt

    class Interrupted(torch.optim.SGD):
        def step(self, closure=None):
            maybe("step")
            return super().step()

    model = nn.Sequential(nn.Linear(4, 2), module(lambda self, x: maybe("forward") or x + 1))
    model, optimizer, session = watched(model, Interrupted)
    train(model, optimizer, session)
    interrupt[0] = True
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, session)
    model.eval()(torch.full((3, 4), 1e6))
    train(model.train(), optimizer, session, steps=2)
    table = finished(session).tensors(session.id)
    assert list(logged(session)) == [0, 1, 2]
    assert table["max"].max() < 1e3
    assert [row["name"] for row in rows(table, step=2, kind="activations")] == ["input", "0", "1"]


def test_forked_loaders_leave_the_session_alone():
    _, errors = run_script("""
        import os, sys, torch, dashtrain
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        session = dashtrain.watch(model, optimizer, id="s", stats=dashtrain.StatsConfig(every=1))

        def collate(items):
            session.log(from_child=1)
            session.finish()
            return torch.stack(items)

        data = list(torch.randn(8, 4))
        forked = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(data, 4, collate_fn=collate, **forked)
        for epoch in range(25):
            for x in loader:
                model(x).sum().backward()
                optimizer.step()
                session.log(loss=epoch)
        if not os.fork():
            sys.exit()  # Through the exit handlers.
        os.wait()
        session.flush()
        assert dashtrain.read().sessions()["status"].tolist() == ["running"]
    """)
    reader = dashtrain.read()
    assert "DashtrainWarning" not in errors and "Traceback" not in errors
    assert reader.scalars("s")["value"].tolist() == [step // 2 for step in range(50)]
    assert len(reader.reports("s")["step"]) == 50


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_can_have_its_own_session(method, tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, sys, dashtrain
kept = []
def child(fails):
    kept.append(dashtrain.init(id=f"child{fails}"))
    kept[0].log(loss=1)
    assert not fails
if __name__ == "__main__":
    with dashtrain.init(id="parent") as session:
        session.flush()
        for fails in (0, 1):
            process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=(fails,))
            process.start(), process.join()
            session.log(loss=2)
""")
    run_script(
        f"import subprocess, sys; subprocess.run([sys.executable, 'job.py', '{method}'], check=True)",
        cwd=tmp_path,
    )
    sessions = [(row["id"], row["status"], row["last_step"]) for row in rows(dashtrain.read().sessions())]
    assert sessions == [("parent", "finished", 1), ("child0", "finished", 0), ("child1", "failed", 0)]


def test_no_tensor_or_graph_is_kept_alive():
    outputs = []
    model = nn.Sequential(nn.Linear(4, 4), module(lambda self, x: outputs.append(weakref.ref(x)) or x * x))
    model, optimizer, session = watched(model)
    gc.disable()
    try:
        train(model, optimizer, session, steps=2)
        assert [reference() for reference in outputs] == [None, None]
    finally:
        gc.enable()


def test_a_model_that_goes_is_freed_and_its_last_parameters_are_kept():
    model, optimizer, session = watched(stats=dashtrain.StatsConfig(every=10))
    train(model, optimizer, steps=3)
    weight, mean = weakref.ref(model[0].weight), model[0].weight.mean().item()
    del model, optimizer
    gc.collect()
    assert weight() is None
    session.log(test_accuracy=1)
    assert one(finished(session).tensors(session.id), step=2, name="0.weight")["mean"] == pytest.approx(mean)


def test_a_cell_run_again_with_a_new_model_ends_the_old_session():
    for _ in range(2):
        model, optimizer, session = watched()
        train(model, optimizer, session)
    gc.collect()
    eventually(lambda: dashtrain.read().sessions()["status"].tolist() == ["finished", "running"])


def test_a_huge_parameter_stays_within_the_memory_bound():
    script = """
        import resource, sys, torch, dashtrain.kernels.llvm_kernel
        dashtrain.kernels.llvm_kernel.LLVM.wait()
        model = torch.nn.Linear(10_000, 5_000, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        session = dashtrain.watch(model, optimizer, id="s", stats=dashtrain.StatsConfig(extra_memory_mb=32))
        session.flush()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        optimizer.step()
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(grown / (2**20 if sys.platform == "darwin" else 2**10))
    """
    assert float(run_script(script)[0]) < 40  # A whole copy is 191 MiB.
    table = dashtrain.read().tensors("s")
    update = one(table, kind="updates")
    assert (update["sampled"], one(table, kind="parameters")["count"]) == (True, 50_000_000)
    assert (update["mean"], update["ratio"]) == pytest.approx((0.1, 0.5), rel=1e-3)


def test_a_sample_meets_every_column():
    model = nn.Linear(64, 64, bias=False)
    model, optimizer, session = watched(
        model, stats=dashtrain.StatsConfig(extra_memory_mb=4096 / 2**20 / 0.5)
    )
    model.weight.grad = (torch.arange(64) % 4 == 0).float().expand(64, 64).clone()
    optimizer.step()
    update = one(finished(session).tensors(session.id, "updates"))
    assert update["count"] <= 1024
    assert update["mean"] == pytest.approx(0.025, rel=0.02)


def test_many_tiny_steps_accumulate_nothing():
    model, optimizer, session = watched(nn.Linear(4, 1), stats=dashtrain.StatsConfig())
    counts = []
    for _ in range(8):
        train(model, optimizer, session, steps=1500)
        session.flush()
        gc.collect()
        is_weak = [type(candidate) is weakref.ref for candidate in gc.get_objects()]
        counts.append((is_weak.count(False), is_weak.count(True)))
    # A leak shows in every round, unlike what the writer thread makes once.
    others, weak = np.median(np.diff(counts, axis=0), 0)
    assert others < 50 and weak < 300  # sqlite3 lets up to 200 references to closed cursors gather.


@pytest.mark.planted_fault
@pytest.mark.parametrize(
    "broken",
    [
        "recording.reports.drafts.summarize",
        "capture.forward.tensors_in",
        "capture.measuring.Snapshot",
        "capture.graph_edges.find_edges",
        "recording.reports.drafts.pack_cells",
    ],
)
def test_a_fault_inside_dashtrain_warns_once_is_counted_and_spares_training(broken, monkeypatch):
    def fail(*_, **__):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(f"dashtrain.{broken}", fail)
    model, optimizer, session = watched()
    with pytest.warns(DashtrainWarning, match="ZeroDivisionError: planted") as caught:
        train(model, optimizer, session, steps=3)
        reader = finished(session)
    assert len(caught) == 1
    assert list(logged(session)) == [0, 1, 2]
    assert reader.workers(session.id)["dropped"][0] > 0


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_torch_can_swap_the_parameters_of_a_watched_model(steps):
    model, optimizer, session = watched()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        train(model, optimizer, session, steps)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        model.double().float()
        train(model, optimizer, session, steps=2)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert list(logged(session)) == list(range(steps + 2))
