"""Writes the plan of each graph, as a new function beside it.

Each op becomes one step. Consecutive steps that need no Python (see `forms`) make one `plan.run`.
Each value is freed after the last step that uses it.

The graph calls its kernels with `graph.call` if it comes from `fuse`, and as registered ops if it
was imported from an FX graph that is fused already.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import SymInt
from fxmlir.dialects.fx import native, program, views
from fxmlir.dialects.fx.solving import Bindings
from fxmlir.dialects.kernel.views import FunctionOp
from fxmlir.passes.plan import forms
from fxmlir.passes.plan.forms import Form

_KERNEL_OP = "custom.fxmlir."
_APART = "custom.fxmlir_checks.apart.default"
_NEEDS_PYTHON = {
    native.GETITEM: "it picks an item out of a Python object",
    "py.call_module": "it calls a module",
    "py.call_method": "it calls a method of a Python object",
}


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    kernels = {program.name_of(function): function for function in program.kernels(module)}
    planned = {attributes.get(function, program.PLAN) for function in program.plans(module)}
    for graph in program.graphs(module):
        if program.name_of(graph) not in planned:
            _Planner(settings, kernels).function(graph)


def known_overwrites(
    call: ir.Operation, kernels: Mapping[str, ir.Operation]
) -> tuple[tuple[int, int], ...]:
    """What a call says of its kernel, or else what its kernel form says, if that is here."""
    if plan.OVERWRITES in call.attributes:
        return tuple(attributes.get(call, plan.OVERWRITES))
    scheduled = kernels.get(f"{attributes.get(call, 'callee')}_cpu")
    return () if scheduled is None else FunctionOp(scheduled).overwrites


def _without_versions(graph: ir.Operation) -> ir.Operation:
    """A detached copy with no `fx.after`. Steps run in order, so a tensor needs no versions."""
    copy: ir.Operation = graph.clone(ip=False).operation
    for op in ops.children(copy):
        if op.name == "fx.after":
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
    return copy


def _is_size(value: ir.Value) -> bool:
    return isinstance(types.type_of(value), SymInt)


@dataclass
class _OpenRun:
    """Steps that more may join. They are in a stand-in, since operands and results come last."""

    stand_in: ir.Operation
    operands: dict[ir.Value, None] = field(default_factory=dict)
    made: set[ir.Value] = field(default_factory=set)
    meanings: list[ir.Value] = field(default_factory=list)  # the graph's values, for those made
    conditions: dict[Size, None] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)


class _Planner:
    def __init__(self, settings: program.Settings, kernels: dict[str, ir.Operation]) -> None:
        self.settings = settings
        self.kernels = kernels
        self.written = {name: program.written_by(function) for name, function in kernels.items()}
        self.values: dict[ir.Value, ir.Value] = {}  # the plan's, for each of the graph's
        self.unplanned_uses: dict[ir.Value, int] = {}
        self.read_only: set[ir.Value] = set()
        self.bindings = Bindings[ir.Value]()
        self.sizes: dict[Size, ir.Value] = {}  # each `fx.size` so far
        self.forms: dict[tuple[Any, ...], Form] = {}  # since a model's layers are alike
        self.open: _OpenRun | None = None

    def function(self, graph: ir.Operation) -> None:
        name = program.name_of(graph)
        with ir.InsertionPoint.after(graph), graph.location:
            graph = _without_versions(graph)
            arguments = list(ops.body(graph).arguments)
            places = [argument.location for argument in arguments]
            function = ops.create_function(f"{name}_plan", [a.type for a in arguments], places)
        attributes.put(function, program.PLAN, ir.FlatSymbolRefAttr.get(name))
        self.values.update(zip(arguments, ops.body(function).arguments, strict=True))
        self.bindings.learn_inputs((value, types.type_of(value)) for value in arguments)
        *body, end = ops.children(graph)
        self.read_only = forms.read_only_views(body, self.written)
        self.count_uses([*body, end], 1)
        with ir.InsertionPoint(ops.body(function)):
            for op in body:
                with op.location:
                    self.convert(op)
                self.count_uses([op], -1)
            self.close_run()
        with end.location:
            ops.finish_function(function, self.operands(end))
        _free_after_last_use(ops.children(function), set())

    def count_uses(self, users: Sequence[ir.Operation], change: int) -> None:
        for value in (value for op in users for value in op.operands):
            self.unplanned_uses[value] = self.unplanned_uses.get(value, 0) + change

    def operands(self, op: ir.Operation) -> list[ir.Value]:
        try:
            return [self.values[value] for value in op.operands]
        except KeyError:
            problem = f"'{op.name}' op uses the token of a write, and only 'fx.after' can"
            raise CompileError(problem, where=ops.source_line(op.location)) from None

    def define(self, meaning: ir.Value, value: ir.Value) -> None:
        self.values[meaning] = value
        if self.open is not None and value in self.open.made:
            self.open.meanings.append(meaning)

    def convert(self, op: ir.Operation) -> None:
        name = op.name
        if name == "fx.size":
            type_ = types.type_of(op.result)
            assert isinstance(type_, SymInt)
            self.define(op.result, self.size(type_.value))
        elif name in plan.LOOKUPS:
            attrs = dict(op.attributes.items())
            self.define(op.result, ops.create(name, [op.result.type], (), attrs).result)
        elif name == native.INNER_TENSOR and (path := self.path_of(op.operands[0])):
            (field,) = native.arguments(op).values()
            attrs = {native.NODE: native.node_of(op), "py.target": f"{path}.{field}"}
            self.define(op.result, ops.create(native.ATTRIBUTE, [op.result.type], (), attrs).result)
        elif program.is_call(op):
            self.launch_function(op)
        elif not native.is_native(name):
            where = ops.source_line(op.location)
            raise CompileError(
                f"'{name}' is in no kernel", where=where, note="plan comes after fuse"
            )
        elif op.result not in self.values:  # as the items of a step's results are
            self.native_op(op)

    def path_of(self, value: ir.Value) -> str | None:
        """Where the module holds it, if it is looked up."""
        source = ops.producer(self.values.get(value, value))
        is_held = source is not None and source.name in (native.PARAMETER, native.ATTRIBUTE)
        return attributes.get(source, "py.target") if is_held else None

    def native_op(self, op: ir.Operation) -> None:
        attrs: dict[str, Any] = {**dict(op.attributes.items()), plan.CALLEE: op.name}
        try:
            is_new = self.bindings.learn(op.result, types.type_of(op.result))
            require(not is_new, "a size is first known from its result")
            if op.name.startswith(_KERNEL_OP):
                self.launch_registered(op, attrs)
            else:
                self.define_results(op, self.add_to_run(op, self.form_of(op), attrs))
        except Unsupported as why:
            step = self.add_to_python("plan.host", op, [op.result.type], attrs, str(why))
            self.define(op.result, step.result)

    def define_results(self, op: ir.Operation, step: ir.Operation) -> None:
        if plan.ITEMS in step.attributes:
            for user in ops.users(op.result):
                self.define(user.result, step.results[forms.item_position(user)])
        elif step.results:
            self.define(op.result, step.result)

    def form_of(self, op: ir.Operation) -> Form:
        name = op.name
        operands = tuple(map(types.type_of, self.operands(op)))
        if name == _APART:
            return Form("plan.disjoint", ())
        is_size_op = name in forms.SIZE_OPS and native.is_pure(op) and _is_size(op.result)
        if is_size_op:
            require(self.open, "it computes a size, with no native step before it")
        elif name.startswith("py."):
            raise Unsupported(
                _NEEDS_PYTHON.get(name, "it is a Python function, which has no schema")
            )
        uses = op.result in self.read_only, forms.used_items(op.result), ops.is_used(op.result)
        key = name, repr(native.arguments(op)), operands, op.result.type, native.is_pure(op), uses
        if key not in self.forms:
            self.forms[key] = forms.size(op, operands) if is_size_op else self.best(op, operands)
        return self.forms[key]

    def best(self, op: ir.Operation, operands: Sequence[types.Type]) -> Form:
        with contextlib.suppress(Unsupported):
            if op.name in views.VIEWS and op.result in self.read_only and op.operands:
                return forms.view(op, operands, self.settings)
            if op.name in plan.PRODUCTS:
                return forms.product(op, operands)
        return forms.dispatch(op, operands, self.settings.device)

    def add_to_run(self, op: ir.Operation, form: Form, attrs: dict[str, Any]) -> ir.Operation:
        operands = self.operands(op)
        declared = tuple(map(types.type_of, operands))
        for type_ in declared:
            forms.check_type(type_)
        symbols = types.symbols_in((*declared, *form.results))
        unknown = ", ".join(sorted(symbols - self.bindings.keys()))
        require(not unknown, f"nothing before it gives the size {unknown}")
        if self.open is None:
            self.open = _OpenRun(ops.create("plan.run", regions=1))
            self.open.stand_in.regions[0].blocks.append()
        with ir.InsertionPoint(ops.body(self.open.stand_in)):
            results = list(map(types.to_ir, form.results))
            step = ops.create(form.name, results, operands, {**attrs, **form.attrs})
        self.open.operands.update(
            (value, None) for value in operands if value not in self.open.made
        )
        self.open.made.update(step.results)
        self.open.conditions.update(dict.fromkeys(form.conditions))
        self.open.symbols |= symbols
        return step

    def add_to_python(
        self, name: str, op: ir.Operation, results: list[ir.Type], attrs: dict[str, Any], why: str
    ) -> ir.Operation:
        self.close_run()
        return ops.create(name, results, self.operands(op), {**attrs, plan.REASON: why})

    def launch(
        self, op: ir.Operation, results: Sequence[types.Type], attrs: dict[str, Any]
    ) -> ir.Operation:
        try:
            for type_ in results:
                forms.check_type(type_)
            return self.add_to_run(op, Form("plan.launch", tuple(results)), attrs)
        except Unsupported as why:
            made = list(map(types.to_ir, results))
            return self.add_to_python("plan.launch", op, made, attrs, str(why))

    def launch_function(self, call: ir.Operation) -> None:
        name = attributes.get(call, "callee")
        if name not in self.kernels:
            problem = f"'{call.name}' op calls '{name}', which is not a kernel"
            raise CompileError(problem, where=ops.source_line(call.location))
        overwrites = known_overwrites(call, self.kernels)
        attrs = {plan.CALLEE: name, native.WRITES: self.written[name], plan.OVERWRITES: overwrites}
        tensors = [result for result in call.results if types.type_of(result) is not None]
        given = {key: value for key, value in attrs.items() if value}
        step = self.launch(call, list(map(types.type_of, tensors)), given)
        for meaning, value in zip(tensors, step.results, strict=True):
            self.define(meaning, value)

    def launch_registered(self, op: ir.Operation, attrs: dict[str, Any]) -> None:
        are_known = not any(isinstance(x, OperandRef) for x in native.arguments(op).values())
        require(are_known, "its options are not known until it is called")
        attrs = {key: value for key, value in attrs.items() if key != native.EFFECT}
        attrs[plan.CALLEE] = op.name.removeprefix(_KERNEL_OP).partition(".")[0]
        whole = types.type_of(op.result)
        results: Sequence[types.Type] = [whole]
        if isinstance(whole, tuple) and forms.used_items(op.result) is not None:
            results = whole
            attrs[plan.ITEMS] = True
        elif whole is None and not ops.is_used(op.result):
            results = []
        self.define_results(op, self.launch(op, results, attrs))

    def close_run(self) -> None:
        closing = self.open
        self.open = None
        if closing is None:
            return
        needed = [meaning for meaning in closing.meanings if self.unplanned_uses.get(meaning)]
        yielded = sorted(dict.fromkeys(map(self.values.__getitem__, needed)), key=_is_size)
        with closing.stand_in.location:
            symbols = [self.size(expr.symbol(name)) for name in sorted(closing.symbols)]
            operands = list(dict.fromkeys([*closing.operands, *symbols]))
            attrs = {"requires": list(closing.conditions)} if closing.conditions else None
            whole = ops.create("plan.run", [v.type for v in yielded], operands, attrs, regions=1)
            ops.body(closing.stand_in).append_to(whole.regions[0])
            with ir.InsertionPoint(ops.body(whole)):
                ops.create("plan.yield", operands=yielded)
        closing.stand_in.erase()
        results = dict(zip(yielded, whole.results, strict=True))
        self.values.update({meaning: results[self.values[meaning]] for meaning in needed})

    def size(self, size: Size) -> ir.Value:
        if size not in self.sizes:
            self.sizes[size] = ops.create("fx.size", [types.to_ir(SymInt(size))]).result
        return self.sizes[size]


def _free_after_last_use(body: Sequence[ir.Operation], spared: set[ir.Value]) -> None:
    """`spared` has the values that are needed later, and gets those that these steps use."""
    spared.update(op.result for op in body if op.name in plan.LOOKUPS)
    spared.update(body[-1].operands)
    for op in reversed(body[:-1]):
        if op.name == "plan.run":
            _free_after_last_use(ops.children(op), spared)
        last = [v for v in dict.fromkeys([*op.operands, *op.results]) if v not in spared]
        spared.update(last)
        if held := [value for value in last if not _is_size(value)]:
            with ir.InsertionPoint.after(op), op.location:
                ops.create("plan.free", operands=held)
