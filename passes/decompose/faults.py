"""Keeps an exception in a rule or a probe from failing the whole graph.

Rules emit only ops without effects, so what one has left half done is dead code.
"""

import contextlib
from collections.abc import Iterator

from fxmlir.dialects.core import errors
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import PassError, Unsupported
from fxmlir.dialects.fx import native, program, sources
from fxmlir.passes.decompose import probes


class Fault(Unsupported):
    """Why an op stays native, where no rule meant it to."""


def _is_malformed(op: ir.Operation, settings: program.Settings) -> bool:
    """Arguments that eager rejects, or a type that is out of date, can trip a rule in any way."""
    try:
        return op.name.startswith("aten.") and not probes.is_consistent(
            probes.Call.of(op, settings)
        )
    except Exception as error:  # which may be the very fault
        return isinstance(error, Unsupported)


@contextlib.contextmanager
def contained(op: ir.Operation, settings: program.Settings) -> Iterator[None]:
    """Makes any exception a `Fault`. Under `strict` it is an error, unless the op is to blame."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        problem = f"cannot be decomposed: {errors.describe(error)}"
        if settings.strict and not _is_malformed(op, settings):
            raise PassError(
                f"{native.torch_name(op.name)} (node {native.node_of(op)}) {problem}",
                where=sources.model_line(op.location),
                note="without strict=True, this op runs unfused",
            ) from error
        raise Fault(problem) from error
