"""Lowers each kernel to kernel form, as a new function beside it.

A kernel's parts are put in levels, so that each comes after those that it depends on. `parts` then
gives each level its phase, and each of its iteration spaces a nest.
"""

from collections.abc import Mapping, Sequence

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import program, tables, traits
from fxmlir.dialects.kernel.views import FunctionOp
from fxmlir.passes import space
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop import apply_table
from fxmlir.passes.schedule.parts import Scheduler, writes_visibly
from fxmlir.passes.space import Definition, Definitions, Output, checks

Part = dict[ir.Value, Output]  # by the results of their stores


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    examples = program.kernel_examples(module)  # has an entry for each kernel
    for function in (f for f in program.kernels(module) if kernel.SCHEDULED not in f.attributes):
        name = program.name_of(function)
        target = functions.actual(settings.target_of(program.device_of(function)), settings)
        if f"{name}_{target.processor}" not in examples:
            with ir.InsertionPoint(ops.body(module)), function.location:
                _lower(function, target, examples[name])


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


def _parts(source: ir.Operation) -> list[Part]:
    stores = [op for op in ops.children(source)[:-1] if traits.is_store(op.name)]
    numbers = {op.result: attributes.get(op, fx.PART, 0) for op in stores}
    parts: dict[int, Part] = {n: {} for n in sorted(numbers.values())}
    for op in stores:
        parts[numbers[op.result]][op.result] = Output.of(op)
    return list(parts.values())


def _levels(parts: Sequence[Part], subgraph: space.Subgraph) -> list[list[Part]]:
    """Each part comes after those that store what it touches, or read what it stores.

    Checks, and writes to arguments, keep their order too.
    """
    last_check = last_write = -1
    levels: list[list[Part]] = []
    stored_in, read_in = dict[ir.Value, int](), dict[ir.Value, int]()
    for part in parts:
        values = {value for output in part.values() for value in output.values}
        read = {x for x in values | subgraph.ancestors(values) if x not in subgraph.inside}
        targets = {output.target for output in part.values() if output.target is not None}
        for op in filter(None, map(ops.producer, (read | targets) - stored_in.keys())):
            problem = f"'{op.name}' op is used before its part has stored it"
            raise CompileError(problem, where=ops.source_line(op.location))
        earlier = [
            *(stored_in.get(x, -1) for x in read | targets),
            *(read_in.get(x, -1) for x in targets),
        ]
        has_checks = bool(checks.of(part.values(), subgraph))
        writes = writes_visibly(part.values(), subgraph.target)
        if has_checks:
            earlier.append(last_write)
        if writes:
            earlier.append(last_check)
        if (level := max(earlier, default=-1) + 1) == len(levels):
            levels.append([])
        levels[level].append(part)
        if has_checks:
            last_check = max(last_check, level)
        if writes:
            last_write = max(last_write, level)
        stored_in.update(dict.fromkeys((output.target or x for x, output in part.items()), level))
        read_in.update({x: max(level, read_in.get(x, 0)) for x in read})
    return levels


def _room_for(output: Output) -> list[list[Size]]:
    """What keeps a scatter's stores in range, like `_requirements`."""
    follows = output.scatter.follows if output.scatter else ()
    pairs = zip(output.type.shape, follows, strict=False)
    return [[size - output.shape[dim]] for size, dim in pairs if dim is not None]


def _lower(source: ir.Operation, target: Target, examples: Mapping[str, int]) -> None:
    facts = attributes.get(source, program.KERNEL)
    rows = tables.of_kernel(source)
    row_size = {tables.ROW_SIZE: {"min": 0}} if rows else {}
    settings = program.Settings(symbols=facts["symbols"] | row_size)
    definitions = Definitions()
    *body, end = ops.children(source)
    inside = {op.result: None for op in body if not traits.is_store(op.name)}
    parts = _parts(source)
    stored = {tensor: output for part in parts for tensor, output in part.items()}
    outputs = list(stored.values())
    inputs = [a for a in ops.body(source).arguments if isinstance(types.type_of(a), Tensor)]
    fresh = [stored[x] for x in end.operands if x in stored and stored[x].target is None]
    argument_types = [a.type for a in inputs] + [types.to_ir(output.type) for output in fresh]
    function = ops.create_function(f"{program.name_of(source)}_{target.processor}", argument_types)
    written = {output.target for output in outputs}
    device = program.device_of(source)
    host_scalars = [a for a in inputs if types.tensor_of(a).is_host_scalar_on(device)]
    by_value = host_scalars if target.processor == "gpu" else []
    roles = ["inout" if a in written else "value" if a in by_value else "in" for a in inputs]
    roles += ["out"] * len(fresh)
    needs = [
        options for value in inside for options in _requirements(definitions[value], definitions)
    ]
    needs += (options for output in outputs for options in _room_for(output))
    requirements = {tuple(o): None for o in needs if not any(map(settings.ranges.nonnegative, o))}
    attributes.put(function, program.KERNEL, facts)
    view = FunctionOp(function)
    view.processor = target.processor
    view.roles = tuple(roles)
    view.requires = tuple(sorted(requirements, key=str))

    buffers = dict(zip([*inputs, *fresh], ops.body(function).arguments, strict=True))
    subgraph = space.Subgraph(
        definitions, inside, types.tensor_of, settings.ranges, settings.typical, target
    )
    scheduler = Scheduler(view, subgraph, buffers, examples)
    with ir.InsertionPoint(ops.body(function)):
        for level in _levels(parts, subgraph):
            for tensor, output in (entry for part in level for entry in part.items()):
                if output.target is None:
                    buffers[output] = buffers.get(output) or scheduler.scratch(output.type)
                    buffers[tensor] = buffers[output]
            scheduler.add_parts([list(part.values()) for part in level])
    view.declare_scratch()
    if rows:
        apply_table.apply(view, source, rows)
    ops.finish_function(function, [])
