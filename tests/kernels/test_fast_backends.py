import threading

import numpy as np
import pytest
import torch

from dashtrain.errors import DashtrainWarning
from dashtrain.kernels import Wanted, dispatch, llvm_kernel, summarize, triton_kernel
from dashtrain.kernels.loading import Backend
from tests.helpers import finished, run_script
from tests.reference import Recording
from tests.training import mlp, watched


def test_reports_do_not_wait_for_a_back_end_to_load(monkeypatch):
    loaded, threads = threading.Event(), []

    def load():
        threads.append(threading.current_thread())
        loaded.wait()

    monkeypatch.setattr(llvm_kernel, "LLVM", Backend("numpy", load))
    assert summarize(np.ones(3, np.float32), Wanted())().mean == 1
    loaded.set()
    llvm_kernel.LLVM.wait()
    assert threading.current_thread() not in threads and len(threads) == 1


@pytest.mark.planted_fault
@pytest.mark.parametrize("load", [lambda: 1 / 0, object], ids=["while loading", "when called"])
@pytest.mark.parametrize("name", ["llvmlite", "triton"])
def test_a_failing_back_end_gives_one_warning_and_the_same_numbers(name, load, monkeypatch):
    broken = Backend("numpy", load)
    monkeypatch.setattr(llvm_kernel, "LLVM", broken)
    monkeypatch.setattr(triton_kernel, "backend_for", lambda _: broken)
    monkeypatch.setattr(dispatch, "TRITON_DEVICE", "cpu" if name == "triton" else "cuda")
    with pytest.warns(DashtrainWarning, match="kernels failed") as seen:
        broken.wait()
        assert [summarize(torch.arange(5.0), Wanted())().mean for _ in range(3)] == [2, 2, 2]
    assert len(seen) == 1


def test_a_back_end_that_is_not_installed_is_no_fault():
    assert Backend("no_such_package", lambda: 1 / 0).wait() is None


def test_a_fork_while_the_loops_compile_is_safe():
    source = """
        import os, signal, time
        from dashtrain.kernels.llvm_kernel import LLVM
        LLVM.get(1)
        while not LLVM.busy.locked() and not LLVM.get():
            time.sleep(0.001)
        if not (child := os.fork()):
            signal.alarm(120)
            from dashtrain.kernels.llvm_loops.compiling import Loops
            os._exit(7 if Loops() and LLVM.wait() else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), bool(LLVM.wait()))
    """
    assert run_script(source)[0] == "7 True\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU the programs run on it.")
def test_a_watched_job_through_tritons_interpreter_matches_the_reference(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "TRITON_DEVICE", "cpu")
    assert triton_kernel.backend_for(torch.device("cpu")).wait()
    launched, launch = [], triton_kernel.summarize_tensors
    monkeypatch.setattr(
        triton_kernel, "summarize_tensors", lambda *given: launched.append(len(given[1])) or launch(*given)
    )
    reference = Recording(mlp())
    model, optimizer, session = watched(reference.model)
    model(torch.randn(8, 4)).square().mean().backward()
    reference.take_step(optimizer)
    assert launched == [1, 1, 1, 1, 4, 4, 4]  # Each activation by itself, and each other kind at once.
    reference.assert_matches(finished(session), session.id, [0])


def test_the_triton_programs_compile_for_a_gpu(tmp_path):
    pytest.importorskip("triton")
    source = """
        import triton
        from triton.backends.compiler import GPUTarget
        from dashtrain.kernels import triton_kernel as kernel, triton_loops as loops
        programs = {
            loops.find_extremes: ("*i64 *i64 *i32", kernel.CHUNK, kernel.TILE),
            loops.add_up: ("*i64 *i64 *i32 *fp64 i32", kernel.CHUNK, kernel.TILE),
            loops.scan_units: ("i64 i64 i64 i64 i64 fp32 fp32 *fp64", kernel.UNIT_TILE),
        }
        for program, (types, *sizes) in programs.items():
            names, types = program.arg_names, types.split()
            signature = dict(zip(names, types + ["constexpr"] * 3))
            for kind in kernel.KINDS.values():
                constants = dict(zip(names[len(types):], [kind, *sizes]))
                source = triton.compiler.ASTSource(program, signature, constants)
                built = triton.compile(source, GPUTarget("cuda", 80, 32), {"enable_fp_fusion": False})
                print(bool(built.asm["cubin"]))
    """
    output, _ = run_script(source, env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)})
    assert output.split() == ["True"] * 9
