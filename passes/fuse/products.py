"""What a product asks of the group that it is in.

A part with a contraction is of the kind `matmul`, and one with an `fx.attend` of the kind
`attention`. Each operand has a *prologue*, and the result an *epilogue*:

- The left operand is read again for each block of columns, so its prologue only moves or widens
  elements. Any arithmetic before that is stored first.
- The right operand, the weight, is read once, so whatever unpacks it is its prologue.
- The scores of attention are never stored, so their product is in their prologue.
- The epilogue is pointwise, and may combine a few products.

    silu(x @ gate.T) * (x @ up.T)       one part, with two products
    rms_norm(x) @ w.T                   two parts, which `chaining` then puts in one kernel
"""

from collections.abc import Container, Iterator, Sequence

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx.products import CONTRACTIONS, PANEL
from fxmlir.dialects.fx.traits import Kind, names
from fxmlir.passes.fuse import limits
from fxmlir.passes.space import Definition, Definitions, Illegal, Space
from fxmlir.passes.space.epilogues import Epilogue

_MOST_IN_AN_EPILOGUE = 3  # each needs a block of its own in the cache
_DEEPEST_SCORES = 1024  # the queries of a block are held whole
_ELEMENTWISE = names(Kind.ELEMENTWISE, "fx")


def _upstream(definitions: Definitions, value: ir.Value) -> Iterator[Definition]:
    """The ops that compute a value, as far back as loads, reductions and products."""
    seen = {value}
    pending = [value]
    while pending:
        yield (definition := definitions[pending.pop()])
        if not (definition.traits.is_load or definition.traits.folds):
            pending += (x for x in dict.fromkeys(definition.operands) if x not in seen)
            seen.update(definition.operands)


def scores(body: Sequence[ir.Operation], definitions: Definitions) -> set[ir.Value]:
    """The products that are needed only as attention's scores, and the values between them."""
    found: set[ir.Value] = set()
    for attention in (op for op in body if op.name == "fx.attend"):
        for source in _upstream(definitions, attention.operands[0]):
            if source.name == "fx.contract":
                found |= _path_to_attention(source.op.result, definitions)
    return found


def recomputed(body: Sequence[ir.Operation], definitions: Definitions) -> set[ir.Value]:
    """The values that only the scores of an `fx.attend` with `recomputes` are computed from.

    A mask that all heads and layers share would be worth storing, but its size is quadratic.
    """
    attentions = {op for op in body if op.name == "fx.attend" and "recomputes" in op.attributes}
    found: set[ir.Value] = set()

    def is_for_scores(use: ir.OpOperand) -> bool:
        user = use.owner.operation
        if user in attentions:
            return bool(use.operand_number == 0)
        return not found.isdisjoint(user.results)

    sources = {d.op for op in attentions for d in _upstream(definitions, op.operands[0])}
    for op in (op for op in reversed(body) if op in sources):
        if not definitions[op.result].traits.folds and all(map(is_for_scores, op.result.uses)):
            found.add(op.result)
    return found


def running_sums(body: Sequence[ir.Operation], definitions: Definitions) -> set[ir.Value]:
    """The inner sums of `a @ b + c @ d + e @ f`. Storing one frees the products before it."""

    def is_product(value: ir.Value) -> bool:
        while (row := definitions[value].traits).converts or row.is_index_map:
            value = definitions[value].operands[0]
        return definitions[value].name in CONTRACTIONS

    sums = [op for op in body if op.name == "fx.add" and any(map(is_product, op.operands))]
    return {op.result for op in sums}.intersection(x for op in sums for x in op.operands)


def _path_to_attention(product: ir.Value, definitions: Definitions) -> set[ir.Value]:
    """Empty unless the product becomes scores, element for element, and nothing else."""
    depth = definitions[definitions[product].operands[0]].type.shape[2]
    if not (isinstance(depth, int) and depth <= _DEEPEST_SCORES):
        return set()
    path = {product}
    pending = [product]
    while pending:
        value = pending.pop()
        is_alike = definitions[value].type.shape == definitions[product].type.shape
        for use in value.uses:
            user = use.owner.operation
            if user.name == "fx.attend" and use.operand_number == 0 and is_alike:
                continue
            is_pointwise = user.name in _ELEMENTWISE and user.name != "fx.check"
            if not (is_pointwise or user.name == "fx.reshape"):
                return set()
            if user.result not in path:
                path.add(user.result)
                pending.append(user.result)
    return path


def _moved(definition: Definition, definitions: Definitions) -> Sequence[ir.Value] | None:
    """The operands whose elements an op only moves or widens. None if it computes its own."""
    traits = definition.traits
    if traits.is_load or traits.is_generator:
        return ()
    if traits.converts:
        source = definitions[definition.operands[0]].type.dtype
        return definition.operands if source.bytes <= definition.type.dtype.bytes else None
    if traits.is_index_map or definition.name == "fx.concat":
        return definition.operands
    if definition.name == "fx.gather":
        return definition.operands[:1]
    if definition.name == "fx.select":  # padding, if its condition follows from the index
        condition = _upstream(definitions, definition.operands[0])
        if not any(d.traits.is_load or d.traits.folds for d in condition):
            return definition.operands[1:]
    return None


def stored_operands(product: Definition, definitions: Definitions) -> list[ir.Value]:
    """The values that its operands are made of, and that must be in memory before it starts."""
    found = []
    pending = [product.operands[0 if product.name in CONTRACTIONS else 1]]
    seen: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            moved = _moved(definitions[value], definitions)
            if moved is None:
                found.append(value)
            pending += moved or ()
    return found


def check(spaces: Sequence[Space], roots: Container[ir.Value]) -> None:
    """Raises unless each product can be computed in blocks, with its prologues and its epilogue."""
    subgraph = spaces[0].subgraph if spaces else None
    written = {store.output.target for space in spaces for store in space.stores}
    for space in (space for space in spaces if space.products):
        epilogue = Epilogue.of(space)
        if epilogue.mixes_dimensions():
            raise Illegal("a matrix product's rows and columns would be interleaved")
        starts = epilogue.first_columns()
        if starts is None or any(expr.exact_quotient(start, PANEL) is None for start in starts):
            raise Illegal("a matrix product's columns would be needed out of order")
        if len({point.definition.name for point in space.products}) > 1:
            raise Illegal("products of different kinds have different loops")
        if not epilogue.follows_groups():
            raise Illegal("a grouped product's rows would be needed out of their groups")
        if len(space.products) > _MOST_IN_AN_EPILOGUE:
            raise Illegal(limits.TOO_LARGE)
        assert subgraph is not None
        for value in subgraph.ancestors(point.definition.op.result for point in space.products):
            if value in subgraph.inside and value in roots:
                raise Illegal("a matrix product would compute it again for each block")
            source = ops.producer(value, "fx.read")
            if source is not None and source.operands[0] in written:
                raise Illegal("it would overwrite elements that are still to be read")
