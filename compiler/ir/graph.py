"""A functional ATen graph as plain data: ops by name, static shapes, no FX objects."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

_T = TypeVar("_T")

Role = Literal["argument", "weight", "state", "constant", "gradient"]
"""How an input varies: with each call, between calls, by the graph's own writes, never, or with each backward pass."""


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device.type)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to the last, gaps included."""
        if not self.numel:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize


InputOrder = Sequence[int | TensorType]
"""Each item is the position of one of a graph's inputs, or the type of an argument that the graph does not read."""


@dataclass(frozen=True)
class Origin:
    """Where in the user's program a node came from."""

    file: str = ""
    line: int = 0
    code: str = ""
    module: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        if not self.module:
            return place
        return f"{place} in {self.module}" if place else f"module {self.module}"


@dataclass(eq=False, repr=False)
class Node:
    """One op. `args` holds every argument under its schema name; tensors are other nodes."""

    op: str
    args: dict[str, Any]
    result: TensorType | tuple[TensorType | None, ...] | None
    origin: Origin = field(default_factory=Origin)

    @property
    def type(self) -> TensorType:
        if not isinstance(self.result, TensorType):
            raise TypeError(f"{self.op} does not return a single tensor")
        return self.result

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.result, TensorType)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def operands(self) -> list[Node]:
        return _nodes_in(self.args.values())

    @property
    def source(self) -> Node:
        """The first tensor argument."""
        return _nodes_in(self.args.values())[0]

    def with_operands(self, replace: Callable[[Node], Any]) -> Node:
        return Node(self.op, map_operands(self.args, replace), self.result, self.origin)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape) if self.is_tensor else ''}>"


@dataclass(eq=False)
class Graph:
    """Nodes in the order that they run. An input is a node whose op is `input`."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    @property
    def has_backward(self) -> bool:
        return any(node.args.get("role") == "gradient" for node in self.inputs)

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def moved(self, device: str, only: Container[Node] | None = None) -> Graph:
        """A copy with all its nodes, or `only` those, on one kind of device."""

        def move(value: Any) -> Any:
            if isinstance(value, TensorType):
                return replace(value, device=device)
            if isinstance(value, tuple):
                return tuple(map(move, value))
            return torch.device(device) if isinstance(value, torch.device) else value

        copies: dict[Node, Node] = {}
        for node in (*self.inputs, *self.nodes):
            copy = copies[node] = node.with_operands(copies.__getitem__)
            if only is None or node in only:
                copy.args, copy.result = {name: move(value) for name, value in copy.args.items()}, move(node.result)
        return Graph(*([copies[node] for node in nodes] for nodes in (self.inputs, self.nodes, self.outputs)))

    def with_inputs(self, order: InputOrder) -> Graph:
        """The same graph with its inputs in this order. Constants stay last."""
        inputs = [self.inputs[each] if isinstance(each, int) else input_node(each) for each in order]
        return Graph(
            [*inputs, *(node for node in self.inputs if node.args["role"] == "constant")], self.nodes, self.outputs
        )

    def verify(self) -> None:
        defined = set(self.inputs)
        for node in self.nodes:
            if missing := [operand for operand in node.operands if operand not in defined]:
                raise ValueError(f"{node} reads {missing[0]} before it is computed")
            defined.add(node)
        if missing := [output for output in self.outputs if output not in defined]:
            raise ValueError(f"the output {missing[0]} is never computed")


def input_node(tensor_type: TensorType, role: Role = "argument") -> Node:
    return Node("input", {"role": role}, tensor_type)


def post_order(root: _T, dependencies: Callable[[_T], Iterable[_T]], done: Container[Any]) -> Iterator[_T]:
    """Yields `root` after its dependencies, skipping what is `done`. The caller adds each item to `done`."""
    pending = [root]  # Not recursive: a chain of ops can be longer than Python's stack.
    while pending:
        if pending[-1] in done:
            pending.pop()
        elif missing := [each for each in dependencies(pending[-1]) if each not in done]:
            pending += reversed(missing)
        else:
            yield pending.pop()


def sources_of(root: Node, is_entered: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """All that a node is computed from, and then itself."""
    found: dict[Node, None] = {}
    for node in post_order(root, lambda node: node.operands if is_entered(node) else [], found):
        found[node] = None
    return list(found)


def map_operands(args: dict[str, Any], replace: Callable[[Node], Any]) -> dict[str, Any]:
    return {name: _replaced(value, replace) for name, value in args.items()}


def _replaced(value: Any, replace: Callable[[Node], Any]) -> Any:
    # Not a closure: a recursive one is a cycle, and would hold the tensors behind `replace` until a collection.
    if isinstance(value, Node):
        return replace(value)
    return [_replaced(item, replace) for item in value] if isinstance(value, list) else value


def _nodes_in(values: Iterable[Any]) -> list[Node]:
    nodes = []
    for value in values:
        if type(value) is Node:
            nodes.append(value)
        elif type(value) is list and value and type(value[0]) is not int:  # Most lists are sizes.
            nodes += _nodes_in(value)
    return nodes
