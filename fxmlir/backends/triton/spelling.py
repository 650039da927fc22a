"""How each scalar op of kernel form is written in Triton, so as to give eager's answer."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxmlir.backends.interface import e4m3_saturates
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import (
    BF16,
    BOOL,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    DType,
)
from fxmlir.dialects.core.ranges import Ranges

# In source, and in a signature. A float8 is held as its bits, since not every GPU has its type.
TYPES = {
    BOOL: ("tl.int1", "i8"),
    U8: ("tl.int8", "i8"),
    I8: ("tl.int8", "i8"),
    I16: ("tl.int16", "i16"),
    I32: ("tl.int32", "i32"),
    I64: ("tl.int64", "i64"),
    E4M3: ("tl.int8", "i8"),
    E5M2: ("tl.int8", "i8"),
    F16: ("tl.float16", "fp16"),
    BF16: ("tl.bfloat16", "bf16"),
    F32: ("tl.float32", "fp32"),
    F64: ("tl.float64", "fp64"),
}
_FLOAT8 = {E4M3: "tl.float8e4nv", E5M2: "tl.float8e5"}

_INFIX = {
    "addf": "+",
    "subf": "-",
    "mulf": "*",
    "addi": "+",
    "subi": "-",
    "muli": "*",
    "divsi": "//",
    "remsi": "%",
    "andi": "&",
    "ori": "|",
    "xori": "^",
    "shli": "<<",
    "shrsi": ">>",
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBDEVICE = {row.on_float: row.name for row in fx.POINTWISE.values()}
_LIBDEVICE |= {"arith.remf": "fmod", "math.roundeven": "nearbyint"}
_CALLS = {
    "negf": "{} * -1.0",  # Triton's own minus is 0 - x, which loses the sign of a zero
    "absf": "tl.abs({})",
    "absi": "tl.abs({})",
    "minsi": "tl.minimum({}, {})",
    "maxsi": "tl.maximum({}, {})",
    "minimumf": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximumf": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "fma": "device.fma({}, {}, {})",
    "select": "tl.where({}, {}, {})",
    "divf": "{} / {}",
}
FOLDS = {"sum": "{} + {}", "prod": "{} * {}", "min": _CALLS["minimumf"], "max": _CALLS["maximumf"]}
FOLDS["logsumexp"] = "device.logaddexp({}, {})"
# On float32, Triton's defaults for these are approximations.
_EXACT = {"divf": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_FAST = {"sqrt": "tl.sqrt({})", "exp": "tl.exp({})"}
_REGISTERS = {I32: "r", I64: "l", F32: "f", F64: "d"}  # in PTX


@dataclass(frozen=True)
class Flags:
    wide: bool  # 64-bit indices
    fast: bool  # numerics
    ptx: bool
    has_float16: bool  # whether any value of the kernel has that type
    converts_float8: bool  # whether to leave that to Triton
    tf32: bool  # whether a dot may round float32 operands to 11 bits
    is_compiled: bool  # or else interpreted
    multiples_of_16: frozenset[str]  # among the sizes


def index_op(
    atom: expr.Atom, spell: Callable[[expr.Atom], str], ranges: Ranges, define: Callable[[str], str]
) -> str:
    """A minimum, maximum, quotient or remainder. `define` makes an operand of each step."""
    a, b = (expr.grouped(arg, spell) for arg in atom.args)
    if atom.kind in ("min", "max"):
        return define(f"tl.{atom.kind}imum({a}, {b})")
    if ranges.nonnegative(atom.args[0]):
        return define(f"{a} {atom.kind} {b}")
    rest = define(f"({a} % {b} + {b}) % {b}")  # Triton's division truncates
    return rest if atom.kind == "%" else define(f"({a} - {rest}) // {b}")


def constant(value: float, dtype: DType, shape: str = "[]") -> str:
    name = TYPES[dtype][0]
    if dtype.is_narrow_float:
        return _narrow(constant(value, F32, shape), dtype, converts_float8=False)
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:
        return f"(tl.full({shape}, 0.0, {name}) * -1.0)"
    if dtype is F32 and math.isfinite(value):  # the shortest text that gives this float32
        texts = (repr(float(f"{value:.{digits}g}")) for digits in range(1, 18))
        exact = struct.pack("f", value)
        text = next(
            t for t in texts if abs(float(t)) <= abs(value) * 1.0000001 and _packed(t) == exact
        )
        return f"tl.full({shape}, {text}, {name})"
    text = (
        repr(value if dtype.is_float else int(value))
        if math.isfinite(value)
        else f'float("{value}")'
    )
    return f"tl.full({shape}, {text}, {name})"


def _packed(text: str) -> bytes:
    return struct.pack("f", float(text)) if abs(float(text)) < 3.40282355e38 else b""


def literal(op: ir.Operation) -> str | None:
    """A constant as a Python number, if Triton reads that the same beside a tensor."""
    if op.name != "arith.constant":
        return None
    dtype, value = attributes.dtype_of(op.result.type), attributes.get(op, "value")
    usual = dtype is F32 and (1e-30 < abs(value) < 1e30 or str(value) == "0.0")
    if usual or (dtype in (I32, I64) and abs(value) < 2**31):
        return constant(value, dtype).split(", ")[1]
    return None


def takes_literal(op: ir.Operation) -> bool:
    short = op.name.partition(".")[2]
    return short in _INFIX or short in ("cmpf", "cmpi")


def from_bits(word: str, dtype: DType) -> str:
    """The value in the low bits of a 64-bit integer."""
    return f"{word}.to(tl.int{dtype.bits}).to({TYPES[dtype][0]}, bitcast=True)"


def _narrow(x: str, dtype: DType, *, converts_float8: bool) -> str:
    if dtype not in _FLOAT8:
        return f"device.narrow({x}, {TYPES[dtype][0]})"
    overflow = "0x7C" if dtype is E5M2 else "0x7E" if e4m3_saturates() else "0x7F"
    function = "narrow_to_float8" if converts_float8 else "narrow_to_float8_by_bits"
    return f"device.{function}({x}, {_FLOAT8[dtype]}, {overflow})"


def exp(x: str, flags: Flags) -> str:
    """Of a float32."""
    return _FAST["exp"].format(x) if flags.fast else f"device.libdevice.exp({x})"


def spell(op: ir.Operation, operands: Sequence[str], flags: Flags) -> str:
    short, dtype = op.name.partition(".")[2], attributes.dtype_of(op.result.type)
    if short == "constant":
        return constant(attributes.get(op, "value"), dtype)
    x, source, name = operands[0], attributes.dtype_of(op.operands[0].type), TYPES[dtype][0]
    if short in _INFIX:
        return f" {_INFIX[short]} ".join(operands)
    match short:
        case "cmpf" | "cmpi":
            numbers = kernel.FLOAT_PREDICATES if short == "cmpf" else kernel.INT_PREDICATES
            relation = next(r for r in numbers if numbers[r] == attributes.get(op, "predicate"))
            return f" {_RELATIONS[relation]} ".join(operands)
        case "extf" if source is BF16 and flags.has_float16:
            return f"device.widen_by_bits({x})"
        case "extf" if source in _FLOAT8:
            function = "widen_float8" if flags.converts_float8 else "widen_float8_by_bits"
            return f"device.{function}({x}, {_FLOAT8[source]})"
        case "extf" if source.is_narrow_float:
            return f"device.widen({x})"
        case "truncf" if dtype.is_narrow_float:
            return _narrow(x, dtype, converts_float8=flags.converts_float8)
        case "extui" if source is I8:
            return f"{x}.to(tl.uint8, bitcast=True).to({name})"
        case "fptosi" if flags.ptx:  # out of range, this saturates where `to` is LLVM's poison
            instruction = f"cvt.rzi.s{dtype.bits}.f{source.bits} $0, $1;"
            registers = f"={_REGISTERS[dtype]},{_REGISTERS[source]}"
            return (
                f"tl.inline_asm_elementwise({instruction!r}, {registers!r}, [{x}], {name}, True, 1)"
            )
        case "extf" | "truncf" | "extui" | "extsi" | "trunci" | "sitofp" | "fptosi":
            return f"{x}.to({name})"
        case "bitcast":
            return f"{x}.to({name}, bitcast=True)"
    templates = {**_CALLS, **(_FAST if flags.fast else _EXACT)} if dtype is F32 else _CALLS
    if short in templates:
        return templates[short].format(*operands)
    return f"device.libdevice.{_LIBDEVICE[op.name]}({', '.join(operands)})"
