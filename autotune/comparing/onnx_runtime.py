"""ONNX Runtime, by way of `torch.onnx.export`, reading and writing torch's tensors in place."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autotune.comparing.contender import Contender, NoResultError
from autotune.comparing.flat import Flat
from autotune.comparing.isolation_private import leaving_no_buffer_hook
from autotune.comparing.subject import Subject
from compiler.frontend.reachable import Reachable
from compiler.support.errors import summarize
from compiler.support.quiet import silently
from compiler.support.structure import flatten
from compiler.support.torch_private import fp32_precision

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_COPIES = ("MemcpyFromHost", "MemcpyToHost")


@contextmanager
def onnx_runtime(subject: Subject) -> Iterator[Contender]:
    provider = provider_for(subject.device)
    if absent := _absent_exporters():
        raise NoResultError("missing", f"The export to ONNX needs more packages. Run: pip install {' '.join(absent)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, silently():
        path = Path(folder, "model.onnx")
        structure, tensors = flatten((subject.args, subject.kwargs))
        flat = Flat(subject.model, Reachable(subject.model).roots, structure)
        with subject.protected():
            outputs = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in flat(*tensors)]
        with subject.protected():
            exported = _export(flat, tensors, path)
        session = open_session(path, provider, _provider_options(subject.device, exported.graph))
        binding = session.io_binding()
        inputs = [tensor.contiguous() for tensor in tensors]
        _bind(binding.bind_input, exported.graph.inputs, inputs)
        _bind(binding.bind_output, exported.graph.outputs, outputs)
        del exported

        def run(*args: Any, **kwargs: Any) -> list[Tensor]:
            session.run_with_iobinding(binding)  # It waits for its own stream.
            return outputs

        if subject.device.type == "cuda":
            torch.cuda.synchronize(subject.device)  # The inputs were written on torch's stream.
        run()
        notes = check_placement(session, provider)
    yield Contender(run, notes, has_own_allocator=True)


def provider_for(device: torch.device) -> str:
    if device.type == "cuda" and torch.version.hip:
        raise NoResultError("missing", "ONNX Runtime is compared on CPUs and NVIDIA GPUs only.")
    provider, package = (CUDA, "onnxruntime-gpu") if device.type == "cuda" else (CPU, "onnxruntime")
    try:
        import onnxruntime
    except ImportError as error:
        cause = "is not installed" if error.name == "onnxruntime" else f"does not load ({summarize(error)})"
        cure = f"Run: pip install {' '.join([package, *_absent_exporters()])}"
        raise NoResultError("missing", f"ONNX Runtime, with its {provider}, {cause}. {cure}") from None
    if provider not in onnxruntime.get_available_providers():
        raise NoResultError(
            "missing",
            f"The model is on a GPU, but this ONNX Runtime has no {provider}. "
            f"Run: pip uninstall onnxruntime && pip install {package}",
        )
    return provider


def open_session(path: Path, provider: str, provider_options: dict[str, Any]) -> Any:
    """An inference session on `provider`, with profiling on until `check_placement` reads it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors are raised too.
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    session = onnxruntime.InferenceSession(str(path), options, providers=[(provider, provider_options)])
    session.disable_fallback()  # Or a run that fails would be repeated on the CPU.
    if provider not in session.get_providers():
        session.end_profiling()
        raise NoResultError(
            "fell_back",
            f"{provider} did not start, and ONNX Runtime fell back to the CPU. "
            "Install the onnxruntime-gpu that is built for this machine's CUDA and cuDNN.",
        )
    return session


def check_placement(session: Any, provider: str) -> list[str]:
    """Notes on the ops that fell back from `provider` to the CPU. Raises if half or more did."""
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    nodes = [node for node in nodes if node["op_name"] not in _COPIES]
    strays = [node["op_name"] for node in nodes if node["provider"] != provider]
    if not strays:
        return []
    names = ", ".join(sorted(set(strays))[:5])
    text = f"{len(strays)} of its {len(nodes)} ops ran on the CPU and not on {provider} ({names})."
    if 2 * len(strays) >= len(nodes):
        raise NoResultError("fell_back", text)
    return [text]


def _absent_exporters() -> list[str]:
    return [name for name in ("onnx", "onnxscript") if find_spec(name) is None]


def _export(flat: Flat, tensors: Sequence[Tensor], path: Path) -> Any:
    try:
        with leaving_no_buffer_hook():
            program = torch.onnx.export(flat, tuple(tensors), dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise NoResultError("failed", f"The export to ONNX failed: {summarize(error.__cause__ or error)}") from error
    assert program is not None
    program.save(path)
    return program.model


def _provider_options(device: torch.device, graph: Any) -> dict[str, Any]:
    if device.type != "cuda":
        return {}
    # It has one switch for TF32 where torch has two.
    op = "conv" if any(node.op_type.startswith("Conv") for node in graph) else "matmul"
    return {"device_id": device.index, "use_tf32": int(fp32_precision("cuda", op) == "tf32")}


def _bind(bind: Any, values: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    if len(values) != len(tensors):
        raise NoResultError("failed", "The exported model does not take and return the tensors that eager does.")
    for value, tensor in zip(values, tensors, strict=True):
        if value.dtype.itemsize != tensor.itemsize:  # The runtime would go by its own type, past the tensor's end.
            raise NoResultError("failed", f"The exported model has {value.dtype} where eager has {tensor.dtype}.")
        device = tensor.device
        bind(value.name, device.type, device.index or 0, int(value.dtype), tuple(tensor.shape), tensor.data_ptr())
