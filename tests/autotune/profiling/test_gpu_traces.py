"""The way from a GPU's events to the tables, on traces that are written out here."""

import itertools
import json
import zlib

import pytest

from autotune.profiling.accounting import parts_of
from autotune.profiling.peaks import Peaks
from autotune.profiling.perfetto import packed_trace
from autotune.profiling.places import Line, Place
from autotune.profiling.tables import BETWEEN_KERNELS, by_kernel, by_line, by_module
from autotune.profiling.trace import CALL, MARKER, Marker, read_call
from autotune.profiling.verdict import Circumstances, judge
from autotune.profiling.work import Work

PEAKS = Peaks(600e12, 3e12, "float16")


class Trace:
    def __init__(self, *windows):
        self.events, self.markers, self._ids = [{"ph": "M", "name": "process_name", "pid": 0}], [], itertools.count(1)
        for start, end in windows:
            self.add("cpu_op", CALL, start, end)

    def add(self, category, name, start, end, **args):
        self.events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start, "args": args})

    def mark(self, line, start, end=None, module=(), label="", work=Work()):  # noqa: B008
        self.add("cpu_op", f"{MARKER}{len(self.markers)}", start, end or start)
        self.markers.append(Marker(Place((Line("net.py", line),), module), label, work))

    def launch(self, api, time, *kernels, category="kernel"):
        correlation = next(self._ids)
        self.add(
            "cuda_runtime" if api.startswith("cuda") else "cuda_driver", api, time, time + 1, correlation=correlation
        )
        for name, start, end in kernels:
            self.add(category, name, start, end, correlation=correlation)

    def allocate(self, time, nbytes, device=1):
        args = {"Bytes": nbytes, "Device Type": device}
        self.events.append({"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "ts": time, "args": args})

    def read(self):
        return read_call(reversed(self.events), self.markers)


def halves(*shapes):
    return {"Input Dims": list(shapes), "Input type": ["c10::Half"] * len(shapes)}


def busy_by_line(parts):
    return {row.line: pytest.approx(1e3 * (row.ms - row.waiting_ms)) for row in by_line(parts) if row.launches}


@pytest.fixture
def eager():
    """The kernels run long after their lines have ended."""
    trace = Trace((0, 500))
    trace.mark(1, 0, module=("up",))
    trace.add("cpu_op", "aten::linear", 5, 30, **halves([4096, 4096], [4096, 4096]))
    trace.add("cpu_op", "aten::mm", 6, 29, **halves([4096, 4096], [4096, 4096]))
    trace.allocate(7, 2**25)
    trace.allocate(8, 999, device=0)
    trace.launch("cudaMemsetAsync", 10, ("Memset (Device)", 100, 102), category="gpu_memset")
    trace.launch("cudaLaunchKernel", 20, ("void gemm<half>", 102, 402))
    trace.mark(2, 40)
    trace.launch("cuLaunchKernelEx", 50, ("my_triton_kernel", 402, 442))
    trace.mark(3, 100)
    trace.add("cpu_op", "aten::item", 100, 450)
    trace.launch("cudaMemcpyAsync", 101, ("Memcpy DtoH", 442, 450), category="gpu_memcpy")
    trace.add("gpu_user_annotation", "a user's range", 100, 450)
    trace.mark(4, 450)
    trace.allocate(460, -(2**25))
    return trace


def test_a_kernel_belongs_to_the_line_that_launched_it(eager):
    parts = parts_of(eager.read(), 400)
    assert busy_by_line(parts) == {1: 302, 2: 40, 3: 8}
    assert [(row.module, row.launches) for row in by_module(parts, {})] == [("", 2), ("up", 2)]
    gemm = by_kernel(parts, PEAKS)[0]
    assert (gemm.kernel, gemm.op, gemm.bound) == ("gemm<half>", "aten::linear", "compute")
    assert (gemm.flops, gemm.moved_bytes, gemm.allocated_bytes) == (2 * 4096**3, 3 * 2**25, 2**25)
    assert eager.read().peak_bytes == 2**25


def test_idle_time_is_what_the_untraced_call_had_and_spares_a_line_that_only_waits(eager):
    waits = {row.line: 1e3 * row.waiting_ms for row in by_line(parts_of(eager.read(), 380)) if row.waiting_ms}
    assert waits == pytest.approx({1: 8, 2: 12, 4: 10})


@pytest.mark.parametrize("whole, bound", [(300, "compute"), (400, "compute"), (600, "compute"), (5000, "host")])
def test_every_table_sums_to_the_whole(eager, whole, bound):
    parts = parts_of(eager.read(), whole)
    for table in (by_line(parts), by_module(parts, {}), by_kernel(parts, PEAKS)):
        assert 1e3 * sum(row.ms for row in table) == pytest.approx(whole)
    verdict = judge(parts, PEAKS, Circumstances(on_gpu=True))
    assert verdict.bound == bound
    assert not any("CUDA graph" in advice for advice in verdict.advice)


def test_many_short_kernels_with_gaps_between_them_are_launch_bound():
    trace = Trace((0, 2000))
    for step in range(50):
        trace.mark(1 + step % 2, 40 * step)
        trace.launch("cudaLaunchKernel", 40 * step + 10, ("small", 40 * step + 20, 40 * step + 23))
    verdict = judge(parts_of(trace.read(), 2000), PEAKS, Circumstances(on_gpu=True))
    assert verdict.bound == "launch" and "CUDA graph" in verdict.advice[0]


def test_a_large_pointwise_op_is_memory_bound():
    trace = Trace((0, 100))
    trace.add("cpu_op", "aten::relu_", 1, 9, **halves([2**26]))
    trace.launch("cudaLaunchKernel", 2, ("clamp", 5, 95))
    verdict = judge(parts_of(trace.read(), 92), PEAKS, Circumstances(on_gpu=True))
    assert verdict.name == "memory-bound" and "99% of the measured bandwidth" in verdict.reason


def test_only_the_quickest_call_counts_and_a_launch_may_go_unreported():
    trace = Trace((0, 900), (1000, 1100))
    trace.mark(1, 0)
    trace.launch("cudaLaunchKernel", 5, ("cold", 10, 800))
    trace.mark(2, 1000)
    trace.add("cpu_op", "aten::add", 1001, 1009, **{"External id": 7})
    trace.mark(3, 1010)
    trace.add("kernel", "warm", 1020, 1050, correlation=99, **{"External id": 7})
    assert busy_by_line(parts_of(trace.read(), 50)) == {2: 30}


def test_a_graphs_kernels_go_to_the_steps_lines_and_overlaps_count_once():
    steps = Trace((0, 900))
    steps.mark(9, 0)
    steps.allocate(1, 4096)
    for turn, (line, kernel) in enumerate([(1, "matmul_ab"), (2, "repack"), (3, "matmul_ab"), (4, "Memcpy DtoD")], 1):
        steps.mark(line, 100 * turn, 100 * turn + 50, (f"layer{line}",), "mm + relu", Work(10**9, 10**6, "float16"))
        steps.launch("cuLaunchKernelEx", 100 * turn + 5, (kernel, 100 * turn + 10, 100 * turn + 90))
    real = Trace((0, 200))
    real.mark(9, 0)
    real.add("cpu_op", "aten::copy_", 1, 5)
    real.launch("cudaMemcpyAsync", 2, ("Memcpy DtoD", 8, 10), category="gpu_memcpy")
    # The second GEMM starts early, and the repacking is hidden on another stream.
    graph = [("matmul_ab", 20, 60), ("repack", 25, 35), ("matmul_ab", 50, 90), ("Memcpy DtoD", 90, 93), ("new", 93, 94)]
    real.launch("cudaGraphLaunch", 10, *graph)
    parts = parts_of(real.read(), 80, steps.read())
    assert busy_by_line(parts) == {1: 40, 2: 0, 3: 30, 4: 3, 9: 3}
    rows = {(row.kernel, row.op): row for row in by_kernel(parts, PEAKS)}
    assert rows["matmul_ab", "mm + relu"].flops == 2 * 10**9
    assert (rows[BETWEEN_KERNELS, ""].ms, rows[BETWEEN_KERNELS, ""].allocated_bytes) == (pytest.approx(0.004), 4096)


def test_the_perfetto_trace_has_lines_in_place_of_markers(eager):
    events = json.loads(zlib.decompress(packed_trace(eager.events, eager.markers, eager.read())))["traceEvents"]
    assert not any(event["name"].startswith(MARKER) for event in events)
    assert any(event.get("cat") == "kernel" for event in events)
    begun = [(event["name"].strip(), event["ts"]) for event in events if event["ph"] == "B"]
    assert begun == [("net.py:1", 0), ("net.py:2", 40), ("net.py:3", 100), ("net.py:4", 450), ("up", 0)]
    assert sum(event["ph"] == "E" for event in events) == len(begun)
