"""Groups primitives into kernels, and replaces each group with a call.

1. `clustering` brings together the ops on each of many tensors, which list ops take in turns.
2. `trees` cuts the graph into expression trees, at the values that are worth computing once, and
   wherever one would exceed the `limits`.
3. `grouping` merges trees into `groups` where `cost` says that one kernel beats two. Trees and
   groups of the same `structure` are planned once.
4. `chaining` joins a matrix product with the groups around it, which `products` keeps apart.
   `launches` joins independent groups, and a scatter with the groups around it.
5. `outline` makes a function of each chain, with `symbols` of its own, named by a hash of its IR.

Each step keeps the order of checks and writes that `failures` asks for.

All the groups of a row function are the parts of one kernel, to which `tables` gives the rows.
"""

import dataclasses

from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.fx import native, program
from fxmlir.dialects.fx.tables import FOR_EACH, ROW, ROW_SIZE
from fxmlir.passes.fuse import tables
from fxmlir.passes.fuse.chaining import Chain, chain
from fxmlir.passes.fuse.clustering import cluster
from fxmlir.passes.fuse.failures import Failures
from fxmlir.passes.fuse.grouping import group
from fxmlir.passes.fuse.groups import Group
from fxmlir.passes.fuse.launches import share_launches
from fxmlir.passes.fuse.outline import outline
from fxmlir.passes.fuse.trees import Forest


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        if ROW not in function.attributes:
            failures = Failures(function, settings)
            cluster(function, failures)
            forest = Forest(function, settings, failures)
            outline(function, forest, share_launches(chain(group(forest))))
    if rows := [function for function in program.graphs(module) if ROW in function.attributes]:
        _fuse_tables(module, rows, settings)


def _fuse_row(function: ir.Operation, settings: program.Settings) -> None:
    for op in ops.children(function):
        if native.is_native(op.name):
            reason = attributes.get(op, native.REASON, "it has not been decomposed")
            problem = f"'{op.name}' op is in a row function, but cannot be in a kernel: {reason}"
            raise CompileError(problem, where=ops.source_line(op.location))
    forest = Forest(function, settings, Failures(function, settings))
    order = group(forest)
    whole = Chain([item for item in order if isinstance(item, Group)])
    others = [item for item in order if not isinstance(item, Group)]
    outline(function, forest, [whole, *whole.views, *others])


def _fuse_tables(
    module: ir.Operation, rows: list[ir.Operation], settings: program.Settings
) -> None:
    count = len(program.kernels(module))
    for function in rows:
        _fuse_row(function, settings)
    of_one_row = program.kernels(module)[count:]
    for graph in program.graphs(module):
        for op in ops.children(graph):
            if op.name == FOR_EACH:
                tables.replace(op, settings)
    for function in (*rows, *of_one_row):
        function.erase()
    symbols = {name: facts for name, facts in settings.symbols.items() if name != ROW_SIZE}
    dataclasses.replace(settings, symbols=symbols).write(module)
