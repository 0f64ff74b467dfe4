"""What every test shares: a throwaway cache folder, one thread, and no GPU tests without a GPU."""

import gc
import logging
import math
import signal
import weakref

import pytest
import torch

from compiler.engine.background import background
from compiler.engine.executable import Executable
from compiler.runtime.cuda_graph import CudaGraph


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """Keeps tests and their child processes out of the user's cache, and off each other's cores."""
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # Tracing makes millions of objects.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBTUNE_CACHE_DIR", str(tmp_path_factory.mktemp("nbtune-cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Tests and nbtune collect often, and would each time walk all that earlier modules imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def without_verified_plans(monkeypatch):
    """Each test checks its kernels, whatever an earlier one left in the cache."""
    monkeypatch.setattr("compiler.verify.verified_cache.has_plan", lambda key: False)


@pytest.fixture(autouse=True)
def keeping_slow_plans(monkeypatch):
    """A busy machine must not turn a test's compiled model into an eager one."""
    monkeypatch.setattr("autotune.measure.speedup._CALL_MS", {"cpu": math.inf, "cuda": math.inf})


@pytest.fixture(autouse=True)
def finishing_plans():
    """A plan that is still being built would run within later tests, and be counted there."""
    yield
    background.wait()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[False, True], ids=["guarded", "frozen"])
def freeze(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On the CPU, generated kernels run in the interpreter."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture
def cuda_graphs(monkeypatch):
    """On the CPU too, a training plan is recorded: a replay works in its workspace's block, and on the same tensors."""

    class Recorded:
        def __init__(self, graph, block):
            self.graph, self.block = weakref.ref(graph), block

        def replay(self):
            graph = self.graph()
            graph.outputs = graph._run(self.block, None)

    def capture(graph, block):
        graph._graph = Recorded(graph, block.fill_(255))

    record = Executable._record
    if not torch.cuda.is_available():
        monkeypatch.setattr("compiler.engine.executable._GRAPH_DEVICES", ("cpu",))
        monkeypatch.setattr(CudaGraph, "_capture", capture)
        monkeypatch.setattr(
            Executable, "_record", lambda self, *args: record(self, *args) if self.inputs.trains else None
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """Given pytest's handlers, this logger would have torch print every graph and guard."""
    logging.getLogger("torch.__trace").handlers.clear()


def pytest_collectstart():
    torch.manual_seed(0)  # Some modules make layers as they are imported.


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
