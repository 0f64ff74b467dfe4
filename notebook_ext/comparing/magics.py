"""The `%compare` magic."""

import re
from typing import Any

from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from compiler.support.errors import UsageError
from notebook_ext.magic_line import split_line
from notebook_ext.silencing import output_can_be_silenced

_VALUE = r"""("[^"]*"|'[^']*'|(?!--)(?:[^\s,]|,\s*)+)"""
_OPTION = re.compile(
    rf"(?:--(freeze|repeat)|--(tune|budget)(?:(?:=|\s+(?=[\d.'\"])){_VALUE})?"
    rf"|--?(b|backends|config|model)(?:=|\s+){_VALUE})(?!\S)"
)


@magics_class
class CompareMagics(Magics):
    @output_can_be_silenced
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def compare(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Time a model's call on several backends, and show one table and chart.

            %compare model(x)
            result = %compare --backends inductor,onnxruntime,nbtune --freeze model(x)

        `%%compare` runs a cell, and takes the model and its inputs from the last call in it.

        options:
          -b, --backends A,B   any of inductor, inductor:reduce-overhead, inductor:max-autotune, onnxruntime,
                               tensorrt and nbtune (all of these), or a registered torch.compile backend
          --config FILE        the tuned-config file for nbtune's row
          --freeze             freeze the model in nbtune's row
          --repeat             go ahead even if the call's effects would be repeated
          --tune [TIME]        tune nbtune's row for 90s, 2m... (60s)
          --model EXPRESSION   compare the last call of this, such as pipe.unet
        """
        # These import torch, which `%load_ext` does not wait for.
        from autotune.comparing import compare
        from notebook_ext.cell import run_cell

        assert self.shell is not None
        given, rest, unknown = split_line(line, _OPTION)
        if unknown or rest.startswith("-") or (cell is not None and rest):
            word = unknown or rest.split()[0]
            raise UsageError(f"%compare does not understand {word!r}. Run %compare? for its options.")
        options, code = dict(map(_option, given)), rest if cell is None else cell
        if not code.strip():
            raise UsageError("%compare needs a call of the model, such as: %compare model(x)")
        scope = self.shell.user_ns if local_ns is None else local_ns
        call, _ = run_cell(self.shell, code, options.pop("model", None), None, cell is not None, scope)
        assert call is not None
        with call.surroundings():
            return compare(call.model, call.args, kwargs=call.kwargs, **options)


def _option(match: re.Match[str]) -> tuple[str, Any]:
    flag, tunes, time, name, value = match.groups()
    if flag:
        return flag, True
    if tunes:
        return "budget", (time or "60s").strip("\"'")
    return "backends" if name == "b" else name, value.strip("\"'")
