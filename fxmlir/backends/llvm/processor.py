"""The processor that code is being emitted for, which need not be the one that runs the compiler.

Like MLIR's insertion point and location, it is set by a `with` around the code that builds ops.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from fxmlir.dialects.core.target import FLOAT16_CONVERSION, Target

_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target")


@contextlib.contextmanager
def emitting_for(target: Target) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def vector_bits() -> int:
    return _target.get().vector_bits


def has_avx512() -> bool:
    return vector_bits() == 512


def converts_float16() -> bool:
    return FLOAT16_CONVERSION in _target.get().features
