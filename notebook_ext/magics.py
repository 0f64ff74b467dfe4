"""The `%%compile` magic."""

import inspect
from contextlib import ExitStack
from typing import Any

from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.display import display

from autotune import api, progress
from notebook_ext.card import card_bundle
from notebook_ext.cell import run_and_find_call
from notebook_ext.live import LiveDisplay, in_notebook
from notebook_ext.magic_options import options_help, parse_options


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
        and `model` stays as it was. Without --tune or --trials there is no search.
        """
        assert self.shell is not None
        options = parse_options(line)
        call, value = run_and_find_call(self.shell, cell, options.model)
        name = options.name or call.variable(self.shell.user_ns)
        function = api.autotune if options.search else api.compile
        with ExitStack() as stack:
            live = stack.enter_context(LiveDisplay()) if in_notebook() else None
            if live:
                stack.enter_context(progress.listening(live))
            with call.surroundings():
                fast = function(call.model, call.args, kwargs=call.kwargs, **options.search, **options.shared)
            self.shell.user_ns[name] = fast
            card = card_bundle(fast.report, name)
            if live:
                live.finish(card)
            else:
                display(card, raw=True)
        return value

    compile.__doc__ = f"{inspect.cleandoc(compile.__doc__ or '')}\n\n{options_help()}"
