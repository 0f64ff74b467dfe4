"""A kernel's source with a header for readers. The source that is built has no comments, so no user text is in it."""

from collections.abc import Sequence

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.ir.graph import Origin
from compiler.ir.serialization import dtype_name
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate

_MOST_ORIGINS = 6


def listing(spec: KernelSpec, candidate: Candidate, device: Device, origins: Sequence[Origin]) -> str:
    try:
        sources = registry.sources(spec, candidate, device)
    except Exception:  # The report must come out whole. Where the kernel is needed, its failure is listed.
        return ""
    comments = [f"{spec.label}, for {device.arch}: {candidate}"]
    comments += [f"{origin}: {origin.code}" if origin.code else str(origin) for origin in origins[:_MOST_ORIGINS]]
    tensors = {f"in{number}": node.type for number, node in enumerate(spec.graph.inputs)}
    tensors |= {f"out{number}": tensor for number, tensor in enumerate(spec.outputs)}
    comments += [f"{name}: {dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in tensors.items()]
    header = "".join(f"# {''.join(c if c.isprintable() else ' ' for c in comment)}\n" for comment in comments)
    return "\n".join(header + source.text for source in sources)
