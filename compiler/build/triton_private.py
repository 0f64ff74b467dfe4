"""Every use of Triton's private names. It imports no torch, so that build processes start quickly."""

from __future__ import annotations

import base64
import contextlib
import copy
import ctypes
import dataclasses
import functools
import hashlib
import json
import linecache
import os
import re
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton import knobs
from triton._C import libtriton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.compiler import compiler as triton_compiler
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from compiler.build import ptx
from compiler.support.stack import with_stack_room

__all__ = ["TensorDescriptor"]

_TOOL_SETTING = re.compile(r"TRITON_(PTXAS\w*|LIBDEVICE)_PATH|TRITON_(DEFAULT_FP_FUSION|OVERRIDE_ARCH)|PTXAS_OPTIONS")
_NAMES = {"triton": triton, "tl": tl, "libdevice": libdevice}
_NAMES |= {"gdc_wait": gdc_wait, "gdc_launch_dependents": gdc_launch_dependents}
_patch_lock = threading.RLock()


@triton.jit
def fast_exp2(x):  # type: ignore[no-untyped-def]
    """Flushes denormal results to zero. To keep them, as `tl.exp2` does in our builds, takes four instructions."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


def define(name: str, text: str, **replacements: Any) -> Any:
    """The kernel that `text` defines. Triton reads a function's source back, so it goes into `linecache`."""
    file = f"<nbtune kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"__name__": "nbtune_kernel", **_NAMES, **replacements}
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _source(request: dict[str, Any]) -> ASTSource:
    parameters = request["parameters"]
    signature = {name: kind for name, kind, _ in parameters}
    # Without these hints loads are neither wide nor pipelined.
    hints = {(place,): [["tt.divisibility", bytes_]] for place, (_, _, bytes_) in enumerate(parameters) if bytes_ > 1}
    exp2 = fast_exp2 if request["arch"].startswith("sm") else tl.exp2
    return ASTSource(define(request["name"], request["text"], fast_exp2=exp2), signature, attrs=hints)


def toolchain() -> str:
    """All that a binary depends on besides its request."""
    return f"{_installation()} {sorted(get_cache_invalidating_env_vars().items())} {_tool_settings()}"


@functools.cache
def _installation() -> str:
    """Identifies the Triton build by version and library size. Triton's own hash takes most of a second."""
    adapter = hashlib.sha256(Path(__file__).read_bytes() + Path(ptx.__file__).read_bytes()).hexdigest()
    return f"{triton.__version__} {os.path.getsize(libtriton.__file__)} {adapter}"


def _tool_settings() -> list[tuple[str, str]]:
    return sorted((name, value) for name, value in os.environ.items() if _TOOL_SETTING.fullmatch(name))


@with_stack_room
def compile_request(request: dict[str, Any]) -> Any:
    """Build for any GPU, present or not. For a build process: Triton's own cache is set aside meanwhile."""
    arch = request["arch"]
    is_nvidia = arch.startswith("sm")
    warp_size = 64 if arch.startswith("gfx9") else 32
    target = GPUTarget("cuda", int(arch[2:]), warp_size) if is_nvidia else GPUTarget("hip", arch, warp_size)
    options = {"num_warps": request["warps"], "num_stages": request["stages"], "sanitize_overflow": False}
    options |= {"debug": "tl.device_assert" in request["text"]} | ({"enable_reflect_ftz": False} if is_nvidia else {})
    with _patching_ptx(), _throwaway_cache():
        return triton.compile(_source(request), target=target, options=options)


@contextlib.contextmanager
def _throwaway_cache() -> Iterator[None]:
    """Triton's cache has no bound, and a search would leave gigabytes of intermediate code in it."""
    unkeyed = mock.patch.object(triton_compiler, "get_cache_key", return_value="")
    with tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), unkeyed:
        knobs.cache.dir, knobs.cache.manager_class = folder, None
        yield


def packed(kernel: Any) -> dict[str, Any]:
    extension = triton_compiler.make_backend(kernel.metadata.target).binary_ext
    return {
        "shared": kernel.metadata.shared,
        "metadata": json.dumps(kernel.metadata._asdict(), default=vars),
        "extension": extension,
        "code": base64.b64encode(kernel.kernel).decode(),
    }


class _Binary(triton_compiler.CompiledKernel):
    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Triton 3.8 unloads the kernel here, through globals that may be gone at exit."""
        if not is_exiting() and hasattr(super(), "__del__"):
            super().__del__()


def unpacked(request: dict[str, Any], binary: dict[str, Any]) -> Any:
    contents = {
        "kernel.json": binary["metadata"].encode(),
        f"kernel.{binary['extension']}": base64.b64decode(binary["code"]),
    }
    with tempfile.TemporaryDirectory() as folder:  # Triton reads a kernel from files only.
        files = {name: Path(folder, name) for name in contents}
        for name, content in contents.items():
            files[name].write_bytes(content)
        return _Binary(_source(request), files, request["name"])


@contextlib.contextmanager
def _patching_ptx() -> Iterator[None]:
    assemble = CUDABackend.make_cubin

    def assemble_patched(self: Any, code: str, *rest: Any) -> Any:
        return assemble(self, ptx.patched(code), *rest)

    with _patch_lock, mock.patch.object(CUDABackend, "make_cubin", assemble_patched):
        yield


def prebuild_launcher(binary: Any) -> None:
    """Triton 3.6 compiles a C launcher for each list of parameters: do that off the user's thread."""
    if binary.metadata.target.backend == "cuda":
        from triton.backends.nvidia import driver

        if hasattr(driver, "make_launcher"):
            with contextlib.suppress(Exception):  # With no driver here, nothing will be launched either.
                driver.CudaLauncher(binary.src, binary.metadata)


def launcher(binary: Any, programs: int, pdl: bool) -> Callable[..., None]:
    """A function of a stream and the kernel's arguments. PDL is a launch flag, so one binary serves both ways."""
    run = copy.copy(binary.run)
    run.launch_pdl = pdl

    def launch(stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)

    return launch


def local_bytes(binary: Any) -> int:
    """Each thread's local memory, which holds what it spills. For a binary that has a launcher."""
    return 4 * binary.n_spills


def interpret(name: str, text: str, programs: int, arguments: Sequence[Any], math: Callable[..., Any]) -> None:
    """Run a kernel on CPU tensors. `math(name, *arrays)` stands in for what the interpreter lacks."""
    import numpy as np

    with _patch_lock, _patched_interpreter(math), np.errstate(all="ignore"):
        _interpreted(name, text, math)[(programs,)](*arguments)


@functools.lru_cache(maxsize=256)
def _interpreted(name: str, text: str, math: Callable[..., Any]) -> Any:
    """Cached, since parsing a kernel can take as long as running it."""
    from triton.runtime import interpreter

    class Library:
        def __getattr__(self, function: str) -> Callable[..., Any]:
            def call(*operands: Any) -> Any:
                first, *rest = (tl.core.to_tensor(operand) for operand in operands)
                first, second = tl.broadcast(first, rest[0]) if rest else (first, first)
                result = math(function, *(operand.handle.data for operand in (first, second)[: len(operands)]))
                return tl.tensor(interpreter.TensorHandle(result, first.dtype.scalar), first.type)

            return call

    stand_ins = {"libdevice": Library(), "gdc_wait": lambda: None, "gdc_launch_dependents": lambda: None}
    stand_ins["fast_exp2"] = lambda x: tl.where(x < -126, 0, tl.exp2(x))
    kernel = interpreter.InterpretedFunction(define(name, text, **stand_ins).fn)
    kernel.rewritten_fn = {}  # The class's own cache has no bound.
    return kernel


@contextlib.contextmanager
def _patched_interpreter(math: Callable[..., Any]) -> Iterator[None]:
    """Interpret without TRITON_INTERPRET, which would stop this process from building, and get bfloat16 right."""
    import numpy as np
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_tensor, cast, dot = interpreter._patch_lang_tensor, builder.cast_impl, builder.create_dot
    combine, atomic = builder.binary_op, builder.create_atomic_rmw

    def widened(operand: Any) -> Any:
        if operand.dtype.scalar == tl.float8e4nv:
            return handle(math("from_float8", operand.data), tl.float32)
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return handle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_with_rounding(self: Any, source: Any, wanted: Any) -> Any:
        if wanted.scalar == tl.bfloat16:
            return handle(math("bfloat16_bits", widened(source).data), tl.bfloat16)
        if wanted.scalar == tl.float8e4nv:
            return handle(math("float8_bits", widened(source).data), tl.float8e4nv)
        return cast(self, widened(source), wanted)

    def combine_with_type(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = combine(self, left, right, operation)  # It gives a comparison the type of what was compared.
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    def atomic_with_bfloat16(self: Any, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if values.dtype.scalar != tl.bfloat16:
            return atomic(self, op, pointers, values, mask, *rest)
        active = mask.data.astype(bool)
        for address, value in zip(pointers.data[active], widened(values).data[active], strict=True):
            cell = ctypes.c_uint16.from_address(int(address))  # Kernels only ever add, and ignore the old value.
            cell.value = int(math("bfloat16_bits", np.uint32(cell.value << 16).view(np.float32) + value))
        return values

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.reshape(())))

    def device_assert(condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            raise IndexError(message)

    own = interpreter._LangPatchScope()
    own.set_attr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)
    own.set_attr(builder, "cast_impl", cast_with_rounding)
    own.set_attr(builder, "create_fp_to_fp", lambda self, source, wanted, rounding: self.cast_impl(source, wanted))
    own.set_attr(builder, "binary_op", combine_with_type)
    own.set_attr(builder, "create_atomic_rmw", atomic_with_bfloat16)
    own.set_attr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
    own.set_attr(
        JITFunction, "__call__", lambda self, *a, **k: interpreter.InterpretedFunction(self.fn).rewrite()(*a, **k)
    )
    own.set_attr(tl, "device_assert", device_assert)
    shared = interpreter.interpreter_builder  # As in a build. The unused checks would take half of the time.
    own.set_attr(shared, "options", dataclasses.replace(shared.options, sanitize_overflow=False))
    language = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        yield
    finally:
        language.restore()
        own.restore()
