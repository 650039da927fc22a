"""The writes that `decompose` makes. Until a native op follows, their values need not be read back.

x.mul_(2);  x.add_(y)      ->      write(x, x * 2 + y)
"""

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx.values import Value
from fxmlir.passes.aliasing import unversioned


def version_after(write: ir.Operation) -> ir.Value:
    """The tensor of an `fx.write` or an `fx.scatter`, once that is done."""
    target = write.operands[0]
    return ops.create("fx.after", [target.type], [target, write.result]).result


def _token(version: ir.Value) -> ir.Value | None:
    """That of the last write which a tensor has waited for."""
    found = None
    while after := ops.producer(version, "fx.after"):
        found = version = after.operands[1]
    return found


class Writes:
    def __init__(self) -> None:
        self.recent: dict[ir.Value | None, Value] = {}  # what was written, by the write's token
        self.overwritten: list[tuple[ir.Value, ir.Value]] = []  # the tokens of two writes

    def _last_into(self, tensor: ir.Value) -> ir.Value | None:
        token = _token(tensor)
        if token is None or token not in self.recent:
            return None
        return token if unversioned(token.owner.operands[0]) == unversioned(tensor) else None

    def held_by(self, tensor: ir.Value) -> Value | None:
        return self.recent.get(self._last_into(tensor))

    def add(self, target: ir.Value, value: Value) -> ir.Value:
        """Returns the tensor's new version."""
        write = ops.create("fx.write", [types.to_ir(None)], [target, value.ir])
        if (earlier := self._last_into(target)) is not None:
            self.overwritten.append((earlier, write.result))
        self.recent[write.result] = value
        return version_after(write)

    def erase_overwritten(self, function: ir.Operation) -> None:
        """Those that nothing has read from memory. Dead code must be gone by now.

        One stays if a check lies between the two, since the caller sees it should that fail.
        """
        checks_before: dict[ir.Value, int] = {}
        count = 0
        for op in ops.children(function) if self.overwritten else ():
            count += op.name == "fx.check"
            if op.name == "fx.write":
                checks_before[op.result] = count
        for earlier, later in self.overwritten:
            if checks_before[earlier] != checks_before[later]:
                continue
            target, versions = earlier.owner.operands[0], [earlier]
            for version in versions:
                afters = (op for op in ops.users(version) if op.name == "fx.after")
                versions += dict.fromkeys(op.result for op in afters if op.operands[1] == version)
            users = (op for version in versions for op in ops.users(version))
            is_seen = any(op.name != "fx.after" and list(op.results) != [later] for op in users)
            if not is_seen and all(unversioned(x) == unversioned(target) for x in versions[1:]):
                for version in reversed(versions):
                    version.replace_all_uses_with(target)
                    version.owner.erase()
