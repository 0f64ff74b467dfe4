"""Compile time and host memory against a model's depth: `python -m benchmarks.scaling [LAYERS...]`. Needs no GPU."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import nbtune


def measure(layers: int) -> tuple[float, float, int]:
    """Seconds, megabytes of growth in this process, and kernels built, for a narrow Llama and an empty cache."""
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, use_cache=False)).eval()
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["NBTUNE_CACHE_DIR"] = folder
        report = nbtune.compile(model, torch.randint(50, (1, 16)), freeze=True, strict=True, target="sm90").report
    return report.compile_seconds, (peak_resident_bytes() - before) / 2**20, report.builds


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[12, 120])
    depths = parser.parse_args().layers
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for depth, (seconds, megabytes, builds) in zip(depths, processes.map(measure, depths), strict=True):
            print(f"{depth} layers: {seconds:.1f} s, {megabytes:.0f} MB, {builds} kernels built")
