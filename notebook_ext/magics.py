"""The `%%compile` magic."""

import gc
import inspect
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.display import display

from autotune.interrupts import interruptible
from autotune.report import progress
from compiler.support.errors import NbtuneError, UsageError, summarize
from notebook_ext.live import LiveDisplay, in_notebook
from notebook_ext.magic_options import MagicOptions, options_help, parse_options
from notebook_ext.silencing import output_can_be_silenced

if TYPE_CHECKING:
    from notebook_ext.model_call import ModelCall


@magics_class
class NbtuneMagics(Magics):
    @output_can_be_silenced
    @no_var_expand
    @cell_magic
    def compile(self, line: str, cell: str) -> Any:
        """Run the cell, compile the model that it calls last, and show the report.

            %%compile --tune 60s --config net.tuned.json
            model = Net().eval().cuda()
            model(x)

        The call names the model and its example inputs. The result is bound as `model_compiled`,
        and `model` stays as it was. Without --tune, --trials, --workers or --storage there is no search.
        A pipeline's call, generate() or a training loop has its modules compiled while it runs.
        """
        assert self.shell is not None
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            live = stack.enter_context(LiveDisplay("cell")) if in_notebook() else None
            # These import torch, which takes seconds: progress shows first.
            from autotune.api import new_job
            from notebook_ext.card import card_bundle, name_bundle
            from notebook_ext.cell import run_cell
            from notebook_ext.cell_job import CellJob
            from notebook_ext.model_call import variable_for

            options, names = parse_options(line), self.shell.user_ns
            job = CellJob(new_job("The cell", lambda: names, options.search, **options.shared))
            if live:
                stack.enter_context(progress.listening(live))
            call, value = run_cell(self.shell, cell, options.model, job)
            if call is None:
                if options.up_to is not None:
                    job.job.on_note("--up-to was not used: it gives one model's largest inputs, and the cell is a job.")
                job.job.on_ended()
                written, fast = job.result()
                name, report = options.name or variable_for(written, None, {}), job.job.report
                report.model = written
            else:
                largest = None if options.up_to is None else _evaluate(options.up_to, self.shell)
                if live:
                    live(progress.Progress())
                name, fast = options.name or call.variable(names), _compile(call, options, largest)
                report = fast.report
            _retire(names.get(name))
            is_rerun, names[name] = name in names, fast
            outputs = card_bundle(report), name_bundle(name)
            if live:
                live.finish(*outputs)
                live.keep_for_a_reloaded_page(outputs[0])
            else:
                display(*outputs, raw=True)
        if is_rerun:
            gc.collect()  # The last compiled model is part of a cycle, and may hold much of the GPU's memory.
        return value

    compile.__doc__ = f"{inspect.cleandoc(compile.__doc__ or '')}\n\n{options_help()}"


def _retire(earlier: Any) -> None:
    from autotune.report.report import Report

    if isinstance(report := getattr(earlier, "report", None), Report):
        report.retire()


def _evaluate(expression: str, shell: InteractiveShell) -> Any:
    try:
        largest = shell.ev(expression)
    except Exception as error:
        raise UsageError(f"--up-to {expression} raised {summarize(error)}") from None
    if largest is None:
        raise UsageError(f"--up-to {expression} is None. Give the largest inputs: a tensor, a tuple or a dict.")
    return largest


def _compile(call: "ModelCall", options: MagicOptions, largest: Any) -> Any:
    from autotune import api

    function = api.autotune if options.search else api.compile
    try:
        with call.surroundings():
            return function(
                call.model, call.args, kwargs=call.kwargs, up_to=largest, **options.search, **options.shared
            )
    except NbtuneError:
        raise
    except Exception as error:
        raise NbtuneError(
            f"nbtune failed unexpectedly: {summarize(error)}\n"
            f"Your own model is unchanged. For a traceback to report, call nbtune.{function.__name__} on it."
        ) from error
