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
"""

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program
from fxmlir.passes.fuse.chaining import chain
from fxmlir.passes.fuse.clustering import cluster
from fxmlir.passes.fuse.failures import Failures
from fxmlir.passes.fuse.grouping import group
from fxmlir.passes.fuse.launches import share_launches
from fxmlir.passes.fuse.outline import outline
from fxmlir.passes.fuse.trees import Forest


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        failures = Failures(function, settings)
        cluster(function, failures)
        forest = Forest(function, settings, failures)
        outline(function, forest, share_launches(chain(group(forest))))
