"""Times Inductor at its best: `torch.compile` with channels-last weights and `cudnn.benchmark`.

It has a process to itself, so that its settings reach neither eager nor nbtune.
"""

import torch

from benchmarks.job import Job
from benchmarks.processes import Step, Turns
from benchmarks.subject import Subject
from compiler.capture.tracing_private import on_compile_end

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@torch.no_grad()
def measure(job: Job, turns: Turns) -> None:
    assert job.inductor is not None
    subject = Subject(job.workload, job.device, turns)
    if not job.freeze:  # SwinIR's first call stores a tensor, which a later replay of Inductor's would overwrite.
        subject.model(*subject.inputs)
    torch.backends.cudnn.benchmark = True
    model = subject.model
    for tensor in (*model.parameters(), *model.buffers()):
        if layout := _CHANNELS_LAST.get(tensor.dim()):
            tensor.data = tensor.data.to(memory_format=layout)
    if job.startup or "autotune" in job.inductor:  # Those modes time kernels while they compile.
        subject.enter(Step.TIME)
    # Its first run picks launch settings and cuDNN's algorithms by timing them, and a busy GPU would mislead it.
    on_compile_end(lambda event: turns.enter(Step.TIME))
    began = turns.clock()
    compiled = torch.compile(model, mode=job.inductor)
    compiled(*subject.inputs)
    subject.enter(Step.TIME)
    turns.record(inductor_mode=job.inductor, inductor_first_call_seconds=turns.clock() - began)
    turns.record(**subject.time(inductor=compiled))
    subject.release_memory()
