"""Compiles the loops for this processor, and makes them callable from Python."""

import ctypes
import math
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir

from dashtrain.kernels.llvm_loops import binning, scanning, units
from dashtrain.kernels.llvm_loops.language import F32, F64, I32, I64, Array, Code, Value

_F32S, _F64S, _I32S, _I64S = (number_type.as_pointer() for number_type in (F32, F64, I32, I64))
_SIGNATURES: dict[Callable[..., None], tuple[Any, ...]] = {
    scanning.scan: (_F32S, I64, _F64S, _F64S),
    binning.count_bins: (_F32S, I64, F64, F64, I64, _F64S, _I64S, _F32S, _I32S),
    units.scan_units: (_F32S, I64, I64, I64, I64, I64, F64, F64, _F64S, _F64S),
}
_C_TYPES = {I64: ctypes.c_int64, F64: ctypes.c_double}

# Python's own arrays are used, because making one and finding its address is far quicker than with NumPy.
_INITIAL_STATE = array("d", [math.inf, -math.inf, 0, 0, 0, 0, 0, math.nan])
_F32_ZERO = array("f", [0])
_F64_ZERO = array("d", [0])
_I32_ZERO = array("i", [0])
_I64_ZERO = array("q", [0])
_LINE_BYTES = 64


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

    def create_state(self) -> "array[float]":
        """Return the state of `scanning.scan` before any value has been seen."""
        return _INITIAL_STATE[:]

    def scan(self, address: int, count: int, state: "array[float]") -> "array[float]":
        """Add values to the state. Return the facts about their blocks, which `count_bins` needs."""
        block_facts = _F64_ZERO * (scanning.BLOCK_FACTS * (count // scanning.BLOCK + 1))
        self._scan(address, count, _address_of(state), _address_of(block_facts))
        return block_facts

    def count_bins(
        self, parts: Iterable[tuple[tuple[int, int], "array[float]"]], low: float, high: float, bins: int
    ) -> "array[int]":
        """Return the counts of equal bins. A part has an address and a count, and their facts from `scan`."""
        counts = _I64_ZERO * bins
        limits = _F32_ZERO * (bins + 1)
        for (address, count), block_facts in parts:
            scratch = _I32_ZERO * (binning.count_scratch(bins, self.lanes) + _LINE_BYTES)
            arrays = _address_of(block_facts), _address_of(counts), _address_of(limits), _aligned(scratch)
            self._count_bins(address, count, low, high, bins, *arrays)
        return counts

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
        tile_sums = _F64_ZERO * (units.TILE_SUMS * units.TILE + _LINE_BYTES)
        self._scan_units(address, *shape, run, unit_count, *bounds, _address_of(results), _aligned(tile_sums))
        return results

    def _find(self, loop: Callable[..., None]) -> Any:
        prototype = ctypes.CFUNCTYPE(
            None, *(_C_TYPES.get(each, ctypes.c_void_p) for each in _SIGNATURES[loop])
        )
        return prototype(self._engine.get_function_address(f"dashtrain_{loop.__name__}"))


def _address_of(numbers: "array[Any]") -> int:
    return numbers.buffer_info()[0]


def _aligned(numbers: "array[Any]") -> int:
    """Return the first address in the array at which a cache line starts. Vectors are faster there."""
    return (numbers.buffer_info()[0] + _LINE_BYTES - 1) & -_LINE_BYTES
