"""A small language for writing vector code in Python.

A loop's Python function runs only once. Its operators do not compute anything: they write LLVM instructions.
So Python's own `for` and `if` decide which code is written, while `code.loop` and `code.when` run later, with
the data. A `Value` is one number, or a vector with a number in each lane.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

F32 = ir.FloatType()
F64 = ir.DoubleType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_BITS = {F32: 32, F64: 64, I16: 16, I32: 32, I64: 64, ir.IntType(1): 1}
LINE_BYTES = 64

Operand: TypeAlias = "Value | float"


def _arithmetic(of_integers: str, of_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def operator(left: "Value", right: Operand) -> "Value":
        write = getattr(left.builder, of_floats if left.is_float else of_integers)
        return Value(left.builder, write(*_match(left, right)))

    return operator


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def operator(left: "Value", right: Operand) -> "Value":
        write = left.builder.fcmp_ordered if left.is_float else left.builder.icmp_signed
        return Value(left.builder, write(sign, *_match(left, right)))

    return operator


class Value:
    """The result of an instruction. Integers are signed, and every comparison with NaN is false.

    A Python number on the right of an operator takes the type of the left side. A single number beside a
    vector is repeated in all lanes.
    """

    def __init__(self, builder: Any, instruction: Any) -> None:
        self.builder = builder
        self.instruction = instruction
        self.lanes: int = getattr(instruction.type, "count", 1)
        self.type = getattr(instruction.type, "element", instruction.type)
        self.is_float = self.type in (F32, F64)

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("A value is not known while the code is written. Use `code.when` or `where`.")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def is_index_below(self, stop: Operand) -> "Value":
        """Return whether an integer is at least zero and less than `stop`."""
        return Value(self.builder, self.builder.icmp_unsigned("<", *_match(self, stop)))

    def to(self, number_type: Any) -> "Value":
        """Convert to another type. Floats are cut towards zero, and an integer must not be negative."""
        is_wider = _BITS[number_type] > _BITS[self.type]
        if number_type in (F32, F64):
            name = ("fpext" if is_wider else "fptrunc") if self.is_float else "sitofp"
        else:
            name = "fptosi" if self.is_float else ("zext" if is_wider else "trunc")
        convert = getattr(self.builder, name)
        return Value(self.builder, convert(self.instruction, _vector_of(number_type, self.lanes)))

    def view(self, number_type: Any) -> "Value":
        """Read the same bits as another type, like `ndarray.view`."""
        lanes = self.lanes * _BITS[self.type] // _BITS[number_type]
        return Value(self.builder, self.builder.bitcast(self.instruction, _vector_of(number_type, lanes)))

    def repeat(self, lanes: int) -> "Value":
        """Return a vector that has this number in all lanes."""
        if lanes == self.lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.type, 1), ir.Undefined)
        single = self.builder.insert_element(empty, self.instruction, I32(0))
        first_lane = ir.Constant(ir.VectorType(I32, lanes), None)
        return Value(self.builder, self.builder.shuffle_vector(single, empty, first_lane))

    def sum(self) -> "Value":
        """Add up the lanes, in any order."""
        return self._reduce("fadd" if self.is_float else "add")

    def min(self) -> "Value":
        """Return the least lane. No lane may be NaN."""
        return self._reduce("fmin" if self.is_float else "smin")

    def max(self) -> "Value":
        """Return the greatest lane. No lane may be NaN."""
        return self._reduce("fmax" if self.is_float else "smax")

    def _reduce(self, operation: str) -> "Value":
        if self.lanes == 1:
            return self
        start = [self.type(-0.0)] if operation == "fadd" else []
        flags = {"fadd": ["reassoc"], "fmin": ["nnan"], "fmax": ["nnan"]}.get(operation, [])
        name = f"vector.reduce.{operation}.{_suffix(self)}"
        return Value(self.builder, _call(self.builder, name, self.type, [*start, self.instruction], flags))


class Variable(Value):
    """A value that a loop or a condition may change. `Code.variable` makes one."""

    def set(self, value: Operand) -> None:
        _, self.instruction = _match(self, value)

    def add(self, value: Operand) -> None:
        self.set(self + value)


class Array:
    """Numbers in memory. Nothing checks an index."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self._builder = builder
        self._pointer = pointer

    def starting_at(self, index: Operand) -> "Array":
        offset = index.instruction if isinstance(index, Value) else I64(index)
        return Array(self._builder, self._builder.gep(self._pointer, [offset]))

    def view(self, number_type: Any) -> "Array":
        """Read the same memory as another type."""
        return Array(self._builder, self._builder.bitcast(self._pointer, number_type.as_pointer()))

    def aligned(self) -> "Array":
        """Skip to where a cache line starts, since a vector that crosses two lines is slower."""
        address = Value(self._builder, self._builder.ptrtoint(self._pointer, I64))
        start = (address + (LINE_BYTES - 1)) & -LINE_BYTES
        return Array(self._builder, self._builder.inttoptr(start.instruction, self._pointer.type))

    def read(self, index: Operand, lanes: int = 1) -> Value:
        """Return this many neighbouring numbers as one vector."""
        return Value(self._builder, self._builder.load(self._point_at(index, lanes), align=1))

    def write(self, index: Operand, value: Value) -> None:
        self._builder.store(value.instruction, self._point_at(index, value.lanes), align=1)

    __getitem__ = read
    __setitem__ = write

    def prefetch(self, index: Operand) -> None:
        """Ask the processor to load a cache line. This is only a hint, so any index is safe."""
        address = self._builder.bitcast(self.starting_at(index)._pointer, ir.IntType(8).as_pointer())
        for_reading, keep_close, is_data = I32(0), I32(3), I32(1)
        _call(self._builder, "prefetch.p0i8", ir.VoidType(), [address, for_reading, keep_close, is_data])

    def _point_at(self, index: Operand, lanes: int) -> Any:
        vector_pointer = _vector_of(self._pointer.type.pointee, lanes).as_pointer()
        return self._builder.bitcast(self.starting_at(index)._pointer, vector_pointer)


class Code:
    """The function that is being written. `lanes` is how many float32 values fit a vector register.

    LLVM wants each value to be assigned once. So where two paths meet, a variable becomes a "phi"
    instruction, which picks the value of the path that was taken.
    """

    def __init__(self, builder: Any, lanes: int) -> None:
        self.lanes = lanes
        self._builder = builder
        self._variables: list[Variable] = []

    def constant(self, number: float, number_type: Any, lanes: int = 1) -> Value:
        return Value(self._builder, number_type(number)).repeat(lanes)

    def variable(self, start: Operand, number_type: Any = I64, lanes: int = 1) -> Variable:
        """Return a variable that lasts until the end of the present block. A `Value` brings its own type."""
        value = start if isinstance(start, Value) else self.constant(start, number_type, lanes)
        self._variables.append(Variable(self._builder, value.instruction))
        return self._variables[-1]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Run the block for each index of `range(start, stop, step)`. `stop` may be a variable."""
        builder = self._builder
        index = self.variable(start)
        variables = list(self._variables)
        entry = builder.block
        head, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        phis = self._join(variables, [variable.instruction for variable in variables], entry)
        builder.cbranch((index < stop).instruction, body, end)
        builder.position_at_end(body)
        yield index
        index.add(step)
        for variable, phi in zip(variables, phis, strict=True):
            phi.add_incoming(variable.instruction, builder.block)
            variable.instruction = phi
        builder.branch(head)
        builder.position_at_end(end)
        self._variables = variables[:-1]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block only if the condition holds."""
        builder = self._builder
        variables = list(self._variables)
        before = [variable.instruction for variable in variables]
        entry = builder.block
        with builder.if_then(condition.instruction):
            yield
            last_block = builder.block
        for variable, unchanged in zip(variables, before, strict=True):
            if variable.instruction is not unchanged:
                (phi,) = self._join([variable], [variable.instruction], last_block)
                phi.add_incoming(unchanged, entry)
        self._variables = variables

    def _join(self, variables: Sequence[Variable], incoming: Sequence[Any], block: Any) -> list[Any]:
        for variable, instruction in zip(variables, incoming, strict=True):
            variable.instruction = self._builder.phi(instruction.type)
            variable.instruction.add_incoming(instruction, block)
        return [variable.instruction for variable in variables]


def where(condition: Value, if_true: Value, if_false: Operand) -> Value:
    """Choose in each lane, like `np.where`."""
    chosen = condition.builder.select(condition.instruction, *_match(if_true, if_false))
    return Value(condition.builder, chosen)


def minimum(first: Value, second: Operand) -> Value:
    """Return the lesser value in each lane, or `second` if one is NaN."""
    return where(first < second, first, second)


def maximum(first: Value, second: Operand) -> Value:
    """Return the greater value in each lane, or `second` if one is NaN."""
    return where(first > second, first, second)


def intrinsic(name: str, *values: Value) -> Value:
    """Apply a function that LLVM has built in, such as "sqrt", to values of one type."""
    first = values[0]
    arguments = [value.instruction for value in values]
    result = _call(first.builder, f"{name}.{_suffix(first)}", first.instruction.type, arguments)
    return Value(first.builder, result)


def _match(left: Value, right: Operand) -> tuple[Any, Any]:
    if not isinstance(right, Value):
        right = Value(left.builder, left.type(right))
    lanes = max(left.lanes, right.lanes)
    return left.repeat(lanes).instruction, right.repeat(lanes).instruction


def _vector_of(number_type: Any, lanes: int) -> Any:
    return number_type if lanes == 1 else ir.VectorType(number_type, lanes)


def _suffix(value: Value) -> str:
    """Return how the names of intrinsics spell this value's type, such as "v8f32"."""
    number = f"{'f' if value.is_float else 'i'}{_BITS[value.type]}"
    return number if value.lanes == 1 else f"v{value.lanes}{number}"


def _call(builder: Any, name: str, result_type: Any, arguments: list[Any], flags: Sequence[str] = ()) -> Any:
    function = builder.module.globals.get(f"llvm.{name}")
    if function is None:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments, fastmath=flags)
