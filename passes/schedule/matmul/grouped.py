"""A grouped product: the `matmul` kind, with each block of rows taken from one group.

Where the groups lie is known only from data. So a point of the grid is a block of columns and a
group, and it loops over the rows of that group. For `ends = [3, 3, 200]` and blocks of 96 rows:

    group 0:  start = 0, count = 3      one step, of 3 rows
    group 1:  start = 3, count = 0      no step, so its matrix is never read
    group 2:  start = 3, count = 197    steps of 96, 96 and 5 rows

A CPU's threads share out the columns, and so get equal work however uneven the groups are.
"""

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.grids import BlockLowering, GridBuilder, RowGroup
from fxmlir.passes.space import Walk

_GROUP = "group"


def _count_groups(builder: GridBuilder) -> Size:
    space = builder.epilogue.space
    ends = space.products[0].definition.operands[2]
    return space.subgraph.definitions[ends].type.shape[0]


def likely_rows(builder: GridBuilder) -> Size:
    """Of one matrix. Most groups have no more than one and a half times their share."""
    rows = builder.epilogue.space.volume(builder.epilogue.rows)
    if builder.choose_group is None:
        return rows
    return expr.ceildiv(3 * rows, 2 * program.typical(_count_groups(builder), {}))


def choose_group(builder: GridBuilder) -> RowGroup:
    """Adds the grid's axis for the groups. Whatever the ends are, the rows stay in range."""
    space = builder.epilogue.space
    product = space.products[0].definition
    rows = product.type.shape[1]
    groups = _count_groups(builder)
    number = builder.add_grid_axis(groups)
    walk = Walk(space.subgraph, {}, None)
    point = walk.visit(product.operands[2], (walk.whole_index(_GROUP, groups),))

    def end_of(group: Size) -> ir.Value:
        end = BlockLowering(builder, walk.space, {_GROUP: group}).of(point)
        return scalars.apply("min", scalars.apply("max", end, 0), scalars.index(rows))

    def unless_at(edge: Size, value: ir.Value, otherwise: Size) -> ir.Value:
        is_at_edge = scalars.apply("eq", scalars.index(number - edge), 0)
        return scalars.select(is_at_edge, scalars.index(otherwise), value)

    start = unless_at(0, end_of(expr.maximum(number - 1, 0)), 0)
    stop = unless_at(groups - 1, end_of(number), rows)
    count = scalars.apply("max", scalars.apply("sub", stop, start), 0)
    return RowGroup(number, builder.bind(start, rows), builder.bind(count, rows))
