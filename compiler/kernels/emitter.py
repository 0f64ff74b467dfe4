"""Prints expressions as lines of Triton. Every anchor writes its kernel through one of these."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from compiler.ir.graph import post_order
from compiler.lowering.value import Value, walk

_PREFIXES = {"index": "i", "load": "x"}


class Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._counts: Counter[str] = Counter()
        # Keyed by value and by text, so that equal expressions built apart are computed once.
        self._names: ChainMap[Value | str, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """An indented block. Values first computed inside go out of scope at its end."""
        self.line(header)
        self._depth += 1
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._depth -= 1

    def fresh_name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def bind(self, value: Value, name: str) -> None:
        """Records that the kernel's own code has computed `value` as `name`."""
        self._names[value] = name

    def assume(self, value: Value, text: str) -> None:
        """In this block, prints `text` for every expression that equals `value`."""
        self._names[value.template.format(*map(self.emit, value.args))] = text

    def emit(self, value: Value) -> str:
        """Compute a value, if that has not been done, and return its name."""
        for each in post_order(value, lambda each: each.args, self._names):
            self._names[each] = self._print(each)
        return self._names[value]

    def emit_loads(self, roots: Iterable[Value]) -> None:
        """Issue the roots' loads now, so that they are in flight during what comes next."""
        for value in walk(roots):
            if value.role == "load":
                self.emit(value)

    def _print(self, value: Value) -> str:
        text = value.template.format(*(self._names[arg] for arg in value.args))
        if value.number is not None or text.isidentifier():
            return text
        if text not in self._names:
            if value.role == "statement":
                self._names[text] = ""
                self.line(text)
            else:
                self._names[text] = self.fresh_name(_PREFIXES.get(value.role, "v"))
                self.line(f"{self._names[text]} = {text}")
        return self._names[text]
