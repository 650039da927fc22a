"""Lowers each kernel to kernel form, as a new function beside it.

1. `styles` chooses a style for each of the kernel's iteration spaces, and `lowering` makes a nest.
2. `reshaping` merges axes that always step together, and takes concatenations apart.
3. `splitting` cuts long reductions into phases.
4. `blocking` unrolls matrix products, whose loops `weights` has put in order.
5. `vectorizing` for a CPU, or `tiling` for a GPU, writes on each nest how it is to run.

`parts` takes each part of a kernel through these, and hands products of many rows to a library.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from fxmlir.dialects import attributes, expr, fx, kernel, ops, program, traits, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.errors import CompileError
from fxmlir.dialects.expr import Size
from fxmlir.dialects.target import Target
from fxmlir.dialects.types import Tensor
from fxmlir.passes import space
from fxmlir.passes.schedule import overwriting
from fxmlir.passes.schedule.parts import Scheduler
from fxmlir.passes.space import Definition, Definitions, Output

_VECTOR_BITS = (128, 256, 512)


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    if settings.vector_bits not in _VECTOR_BITS:
        raise CompileError(f"'fx.vector_bits' must be one of {_VECTOR_BITS}")
    examples = program.kernel_examples(module)  # has an entry for each kernel
    for function in (f for f in program.kernels(module) if kernel.SCHEDULED not in f.attributes):
        name, target = program.name_of(function), settings.target_of(program.device_of(function))
        if target.processor == "cpu":
            target = replace(target, vector_bits=settings.vector_bits, features=settings.features)
        if f"{name}_{target.processor}" not in examples:
            with ir.InsertionPoint(ops.body(module)), function.location:
                _schedule(function, target, examples[name])


def _requirements(definition: Definition, definitions: Definitions) -> list[list[Size]]:
    """What keeps an op's reads in range. In each list, one expression must be at least 0."""
    result = definition.type
    found = [[size] for size in result.shape]
    if definition.name in ("fx.reshape", "fx.slice", "fx.gather"):
        source, needs = definitions[definition.operands[0]].type, []
        if definition.name == "fx.reshape":
            needs = [source.numel - result.numel, result.numel - source.numel]
        elif definition.name == "fx.gather":
            needs = [source.shape[definition.attrs["dim"]] - 1]
        else:
            dim, start = definition.attrs["dim"], expr.parse(definition.attrs["start"])
            last = start + expr.parse(definition.attrs["step"]) * (result.shape[dim] - 1)
            needs = [start, last, source.shape[dim] - 1 - start, source.shape[dim] - 1 - last]
        found += [[need, -result.numel] for need in needs]
    return found


def _parts(source: ir.Operation) -> list[dict[ir.Value, Output]]:
    """The outputs of each part, by the results of their stores."""
    stores = [op for op in ops.children(source)[:-1] if traits.is_store(op.name)]
    numbers = {op.result: attributes.get(op, fx.PART, 0) for op in stores}
    parts: dict[int, dict[ir.Value, Output]] = {n: {} for n in sorted(numbers.values())}
    for op in stores:
        target = op.operands[0] if op.name == "fx.write" else None
        output = Output(op.operands[-1], types.tensor_of(target or op.result), target)
        parts[numbers[op.result]][op.result] = output
    if len(parts) > 1 and any(op.name == "fx.write" for op in stores):
        raise CompileError("a kernel of several parts cannot write to its arguments")
    return list(parts.values())


def _check_order(
    part: Mapping[ir.Value, Output], subgraph: space.Subgraph, ready: Set[ir.Value]
) -> None:
    values = {output.value for output in part.values()}
    for value in (values | subgraph.ancestors(values)) - ready:
        if (op := ops.producer(value)) is not None and traits.is_store(op.name):
            problem = f"'{op.name}' op is read before its part has stored it"
            raise CompileError(problem, where=ops.source_line(op.location))


def _schedule(source: ir.Operation, target: Target, examples: Mapping[str, int]) -> None:
    facts = attributes.get(source, program.KERNEL)
    settings, definitions = program.Settings(symbols=facts["symbols"]), Definitions()
    *body, end = ops.children(source)
    inside = {op.result: None for op in body if not traits.is_store(op.name)}
    has_products = any(op.name == "fx.contract" for op in body)
    parts = _parts(source)
    stored = {tensor: output for part in parts for tensor, output in part.items()}
    outputs = list(stored.values())
    inputs = [a for a in ops.body(source).arguments if isinstance(types.type_of(a), Tensor)]
    fresh = [stored[x] for x in end.operands if x in stored and stored[x].target is None]
    argument_types = [a.type for a in inputs] + [types.to_ir(output.type) for output in fresh]
    function = ops.create_function(f"{program.name_of(source)}_{target.processor}", argument_types)
    written = [output.target for output in outputs if output.target is not None]
    device = program.device_of(source)
    host_scalars = [a for a in inputs if types.tensor_of(a).is_host_scalar_on(device)]
    by_value = host_scalars if target.processor == "gpu" else []
    roles = ["inout" if a in written else "value" if a in by_value else "in" for a in inputs]
    roles += ["out"] * len(fresh)
    requirements = {
        tuple(options): None
        for value in inside
        for options in _requirements(definitions[value], definitions)
        if not any(map(settings.ranges.nonnegative, options))
    }
    attributes.put(function, program.KERNEL, facts)
    attributes.put(function, kernel.SCHEDULED, target.processor)
    attributes.put(function, kernel.REQUIRES, sorted(requirements, key=str))

    buffers = dict(zip([*inputs, *fresh], ops.body(function).arguments, strict=True))
    subgraph = space.Subgraph(
        definitions, inside, types.tensor_of, settings.ranges, settings.typical, target
    )
    scheduler = Scheduler(function, subgraph, buffers, examples, fast=facts["numerics"] == "fast")
    with ir.InsertionPoint(ops.body(function)):
        for part in parts:
            _check_order(part, subgraph, buffers.keys())
            for tensor, output in part.items():
                if output.target is None:
                    buffers[output] = buffers.get(output) or scheduler.scratch(output.type)
                    buffers[tensor] = buffers[output]
            scheduler.add_part(list(part.values()), inside)
    if scheduler.lengths.suits:
        attributes.put(function, kernel.SUITS, list(scheduler.lengths.suits))
    scratch = len(ops.body(function).arguments) - len(roles)
    attributes.put(function, kernel.ROLES, roles + ["scratch"] * scratch)
    if target.processor == "cpu" and not has_products and (pairs := overwriting.pairs(function)):
        attributes.put(function, kernel.OVERWRITES, pairs)
    ops.finish_function(function, [])
