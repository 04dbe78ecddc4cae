import sys
import threading

import numpy as np
import pytest
import torch

from dashtrain.errors import DashtrainWarning
from dashtrain.kernels import Wanted, dispatch, llvm_kernel, numpy_kernel, summarize, triton_kernel
from dashtrain.kernels.loading import Backend
from tests.helpers import finished, run_script
from tests.reference import Recording
from tests.training import mlp, watched


def test_a_small_tensor_does_not_wait_for_a_back_end_to_load(monkeypatch):
    loaded, threads = threading.Event(), []

    def load():
        threads.append(threading.current_thread())
        loaded.wait()

    monkeypatch.setattr(llvm_kernel, "LLVM", Backend("numpy", load))
    assert summarize(np.ones(3, np.float32), Wanted())().mean == 1
    loaded.set()
    llvm_kernel.LLVM.wait()
    assert threading.current_thread() not in threads and len(threads) == 1


def test_a_large_tensor_waits_for_the_loops_but_not_for_ever(monkeypatch):
    large, go_on = np.ones(2**20, np.float32), threading.Event()
    loops = llvm_kernel.LLVM.wait()
    monkeypatch.setattr(llvm_kernel, "LLVM", Backend("numpy", lambda: go_on.wait() and loops))
    assert summarize(large, Wanted())().mean == 1

    monkeypatch.setattr(llvm_kernel, "_PATIENCE", 10**5)
    monkeypatch.setattr(numpy_kernel, "summarize_array", None)
    threading.Timer(0.05, go_on.set).start()
    assert summarize(large, Wanted())().mean == 1


def test_llvmlite_is_loaded_only_once_reports_have_cost_enough():
    source = """
        import sys, threading, numpy as np
        from dashtrain.kernels import Wanted, summarize

        def is_loaded_after(tensors):
            for _ in range(tensors):
                summarize(np.ones(10, np.float32), Wanted())
            for thread in threading.enumerate():
                if thread.name == "dashtrain-llvmlite":
                    thread.join()
            return "llvmlite" in sys.modules

        print(is_loaded_after(200), is_loaded_after(1000), "numba" in sys.modules)
    """
    assert run_script(source)[0] == "False True False\n"


def test_a_plain_tensor_is_measured_without_a_tensor_operation():
    assert llvm_kernel.LLVM.wait()
    parameter, called = torch.nn.Parameter(torch.randn(64, 64)), []
    sys.setprofile(lambda frame, event, function: event == "c_call" and called.append(function.__name__))
    try:
        summary = summarize(parameter, Wanted())
    finally:
        sys.setprofile(None)
    assert "data_ptr" in called and not {"detach", "numpy", "reshape"} & set(called)
    assert summary().max == parameter.max().item()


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
