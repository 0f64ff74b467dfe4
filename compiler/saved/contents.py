"""A saved model's description, to and from JSON. Everything that is read is validated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from compiler.capture.fx_import import Result
from compiler.engine.executable import Executable
from compiler.fusion.spec import TEMPLATE_VERSION
from compiler.ir.device import Device
from compiler.ir.graph import Graph
from compiler.ir.layout import allocate
from compiler.ir.options import OPTIONS
from compiler.ir.serialization import graph_from_json, graph_to_json
from compiler.kernels.candidate import Candidate, Choices, picks_from_json, picks_to_json
from compiler.saved import graphs, values
from compiler.saved.errors import InvalidError, quoted, require
from compiler.support.errors import summarize
from compiler.support.redaction import without_paths


@dataclass(frozen=True)
class Tuning:
    """The tuned choices. What a later release or another device cannot use is dropped, with no effect on results."""

    arch: str = "cpu"
    device: str = ""
    disabled: frozenset[str] = frozenset()
    picks: Mapping[str, Candidate] = field(default_factory=dict)

    @staticmethod
    def of(executable: Executable, device: Device) -> Tuning:
        return Tuning(device.arch, device.name, executable.disabled, executable.picks)

    def choices(self, device: Device) -> Choices:
        if device.is_gpu != (self.arch != "cpu"):
            return Choices()
        return Choices.of(self.disabled, self.picks)

    def to_json(self) -> dict[str, Any]:
        return {
            "arch": self.arch,
            "device": self.device,
            "disabled": sorted(self.disabled),
            "version": TEMPLATE_VERSION,
            "picks": picks_to_json(self.picks),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Tuning:
        """The knobs' values are checked against each kernel's own ranges when it is built."""
        stored = data["picks"] if data["version"] == TEMPLATE_VERSION else {}  # Another may lay them out otherwise.
        picks = picks_from_json(stored)
        _texts([data["arch"], data["device"], *(pick.variant for pick in picks.values())])
        return Tuning(data["arch"], data["device"], _options(data["disabled"]), picks)


@dataclass(frozen=True)
class Contents:
    name: str
    graph: Graph
    """Its inputs are the weights and state, then the arguments, then the constants."""
    inputs: list[str | None]
    """The name of the stored tensor for each input. An argument has none, except in format 1."""
    results: tuple[Result, ...]
    mutations: tuple[tuple[int, int], ...]
    positional: list[str]
    arguments: dict[str, values.Description]
    result: values.Description
    disable: frozenset[str]
    """What the user turned off. Unlike the tuning, it holds on every device."""
    tuning: Tuning

    @property
    def device_type(self) -> str:
        nodes = (*self.graph.inputs, *self.graph.nodes)
        return "cuda" if any(node.is_tensor and node.type.device == "cuda" for node in nodes) else "cpu"

    def places(self, *roles: str) -> list[int]:
        return [place for place, node in enumerate(self.graph.inputs) if node.args["role"] in roles]

    def moved(self, device: str) -> Contents:
        """The contents for another kind of device."""
        graph = graphs.portable(self.graph, device)
        arguments = {name: values.moved(each, device) for name, each in self.arguments.items()}
        return replace(self, graph=graph, arguments=arguments, result=values.moved(self.result, device))

    def tensors(self, stored: Mapping[str, Tensor], device: torch.device) -> list[Tensor | None]:
        """A new tensor for each stored input, laid out as the graph reads it."""
        found: list[Tensor | None] = []
        for name, node in zip(self.inputs, self.graph.inputs, strict=True):
            if name is None:
                found.append(None)
                continue
            tensor = stored.get(name)
            wanted = ((*node.shape, 2), node.dtype.to_real()) if node.dtype.is_complex else (node.shape, node.dtype)
            if tensor is None or (tensor.shape, tensor.dtype) != wanted:
                raise InvalidError(f"the tensor {quoted(name)} is not the one that its graph reads")
            tensor = torch.view_as_complex(tensor) if node.dtype.is_complex else tensor
            found.append(allocate(node.type, device).copy_(tensor))
        return found

    def to_store(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Given a tensor for each input, returns those that the file stores, by name."""
        return {name: tensor for name, tensor in zip(self.inputs, tensors, strict=True) if name is not None}

    def to_json(self) -> dict[str, Any]:
        return {
            "name": without_paths(self.name),
            "graph": graph_to_json(self.graph),
            "inputs": self.inputs,
            "results": [["input" if each.of_input else "output", each.source, each.view] for each in self.results],
            "mutations": self.mutations,
            "positional": self.positional,
            "arguments": list(self.arguments.items()),
            "result": self.result,
            "disable": sorted(self.disable),
            "tuning": self.tuning.to_json(),
            "saved_with": f"torch {torch.__version__}",
        }

    @staticmethod
    def from_json(data: Any) -> Contents:
        with reading():
            graph = graph_from_json(data["graph"])
            graphs.check_graph(graph)
            contents = Contents(
                _texts([data["name"]])[0],
                graph,
                list(data["inputs"]),
                tuple(_result(graph, *each) for each in data["results"]),
                tuple(_mutation(graph, *each) for each in data["mutations"]),
                _texts(data["positional"]),
                dict(data["arguments"]),
                data["result"],
                _options(data["disable"]),
                Tuning.from_json(data["tuning"]),
            )
            contents._check()
        return contents

    def _check(self) -> None:
        order = [*self.places("weight", "state"), *self.places("argument"), *self.places("constant")]
        require(order == list(range(len(self.inputs))), "its inputs are not those of its graph")
        arguments = self.places("argument")
        _texts([name for place, name in enumerate(self.inputs) if name is not None or place not in arguments])
        count, taken, returned = len(arguments), _Taken(), _Taken()
        for name in _texts(list(self.arguments)):
            values.builder(self.arguments[name], count)(taken)
        values.builder(self.result, len(self.results))(returned)
        require(taken.keys() >= set(range(count)), "its graph reads a tensor that no argument gives")
        require(all(type(key) is int or key in taken for key in returned), "it returns a value that no argument gives")


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Around code that takes a description's structure on trust."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise InvalidError(f"its description is malformed ({quoted(summarize(error))})") from error


class _Taken(dict[int | str, Any]):
    """Notes which tensors and digests a builder asks for."""

    def __missing__(self, key: int | str) -> None:
        self[key] = None


def _texts(data: Any) -> list[str]:
    require(type(data) is list and all(type(each) is str and each.isprintable() for each in data), "a name is not text")
    return data


def _options(data: Any) -> frozenset[str]:
    return frozenset(_texts(data)).intersection(OPTIONS)


def _result(graph: Graph, side: str, source: int, view: Any) -> Result:
    require(graphs.is_count(source), "a result has no source")
    node = {"input": graph.inputs, "output": graph.outputs}[side][source]
    require(side == "output" or node.args["role"] != "constant", "a result has no source")
    if view is None:
        return Result(source, side == "input", None)
    shape, strides, offset = view
    graphs.check_view(node.type, shape, strides, offset)
    return Result(source, side == "input", (tuple(shape), tuple(strides), offset))


def _mutation(graph: Graph, place: int, output: int) -> tuple[int, int]:
    require(graphs.is_count(place) and graphs.is_count(output), "a write has no source or target")
    require(graph.inputs[place].args["role"] in ("state", "argument"), "it writes to what cannot change")
    require(graph.inputs[place].shape == graph.outputs[output].shape, "a write does not fit its target")
    return place, output
