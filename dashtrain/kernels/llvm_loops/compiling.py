"""Compiles the loops for this processor, and makes them callable from Python."""

import ctypes
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir

from dashtrain.kernels.llvm_loops import binning, scanning, units
from dashtrain.kernels.llvm_loops.language import F32, F64, I32, I64, Array, Code, Value

_F32S, _F64S, _I32S = (number_type.as_pointer() for number_type in (F32, F64, I32))
_SIGNATURES: dict[Callable[..., None], tuple[Any, ...]] = {
    scanning.scan: (_F32S, I64, _F64S, _F64S),
    binning.count_bins: (_F32S, I64, I64, _F64S, _F64S, _I32S),
    units.scan_units: (_F32S, I64, I64, I64, I64, I64, F64, F64, _F64S, _I32S),
}
_C_TYPES: dict[Any, Any] = {I64: ctypes.c_int64, F64: ctypes.c_double}

# Python's own arrays are used, because making one and finding its address is far quicker than with NumPy.
_START = array("d", scanning.START)
_F64_ZERO = array("d", [0])
_I32_ZERO = array("i", [0])


def write_module(lanes: int) -> Any:
    """Return an LLVM module with all loops, for vector registers that hold this many float32 values."""
    module = ir.Module()
    for write, types in _SIGNATURES.items():
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), f"dashtrain_{write.__name__}")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        arguments = [(Value if each.type in _C_TYPES else Array)(builder, each) for each in function.args]
        write(Code(builder, lanes), *arguments)
        builder.ret_void()
    # With a context of its own, the module shares nothing with what numba may be compiling for the job.
    context = binding.create_context()
    parsed = binding.parse_assembly(str(module), context)
    context.detach()  # Otherwise the garbage collector might free it before the module.
    parsed.verify()
    return parsed


class Loops:
    """The compiled loops. They take the address of the values, and release the GIL while they run.

    `lanes` is the width of the vectors. Any width works on any processor, and the default is the fastest.
    """

    def __init__(self, lanes: int | None = None) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list the features of every processor.
            features = ""
        self.lanes = lanes or (16 if "+avx512bw" in features else 8 if "+avx2" in features else 4)
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(binding.get_host_cpu_name(), features, opt=1, jit=True)
        module = write_module(self.lanes)
        module.triple = machine.triple
        self._engine = binding.create_mcjit_compiler(module, machine)  # It owns the machine code.
        self._engine.finalize_object()
        self._scan = self._find(scanning.scan)
        self._count_bins = self._find(binning.count_bins)
        self._scan_units = self._find(units.scan_units)

    def summarize(self, spans: Callable[[], Iterable[tuple[int, int]]], bins: int) -> "array[float]":
        """Make both passes. Return the state of `scanning.scan`, followed by the counts of the bins.

        `spans` is called once for each pass, and yields addresses with their numbers of values. If all finite
        values are equal, the counts stay zero.
        """
        state = _START + _F64_ZERO * bins
        state_address = _address_of(state)
        facts_by_span = []
        for address, count in spans():
            facts = _F64_ZERO * (scanning.BLOCK_FACTS * (count // scanning.BLOCK + 1))
            self._scan(address, count, state_address, _address_of(facts))
            facts_by_span.append(facts)
        if bins and state[0] < state[1]:
            scratch = _I32_ZERO * binning.count_scratch(bins, self.lanes)
            for (address, count), facts in zip(spans(), facts_by_span, strict=True):
                self._count_bins(
                    address, count, bins, state_address, _address_of(facts), _address_of(scratch)
                )
        return state

    def scan_units(
        self,
        address: int,
        shape: tuple[int, int, int],
        run: int,
        unit_count: int,
        bounds: tuple[float, float],
    ) -> "array[float]":
        """Return the results of `units.scan_units`."""
        results = _F64_ZERO * (1 + 2 * unit_count)
        scratch = _I32_ZERO * units.SCRATCH
        self._scan_units(
            address, *shape, run, unit_count, *bounds, _address_of(results), _address_of(scratch)
        )
        return results

    def _find(self, loop: Callable[..., None]) -> Any:
        prototype = ctypes.CFUNCTYPE(
            None, *(_C_TYPES.get(each, ctypes.c_void_p) for each in _SIGNATURES[loop])
        )
        return prototype(self._engine.get_function_address(f"dashtrain_{loop.__name__}"))


def _address_of(numbers: "array[Any]") -> int:
    return numbers.buffer_info()[0]
