"""The `%compare` magic."""

import re
from typing import Any

from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from compiler.support.errors import UsageError
from notebook_ext.silencing import output_can_be_silenced

_OPTION = re.compile(r"""\s*(?:--(freeze|repeat)|--?([a-z]+)(?:=|\s+)("[^"]*"|'[^']*'|(?:[^\s,]|,\s*)+))(?!\S)""")
_NAMES = {"b": "backends", "tune": "budget"} | {name: name for name in ("backends", "budget", "config", "model")}


@magics_class
class CompareMagics(Magics):
    @output_can_be_silenced
    @no_var_expand
    @line_cell_magic
    def compare(self, line: str, cell: str | None = None) -> Any:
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
          --tune TIME          tune nbtune's row for 90s, 2m...
          --model EXPRESSION   compare the last call of this, such as pipe.unet
        """
        # These import torch, which `%load_ext` does not wait for.
        from autotune.comparing import compare
        from notebook_ext.cell import run_and_find_call

        assert self.shell is not None
        options, rest = _split(line)
        if rest.startswith("-") or (cell is not None and rest and not rest.startswith("#")):
            raise UsageError(f"%compare does not understand {rest.split()[0]!r}. Run %compare? for its options.")
        code = rest if cell is None else cell
        if not code.strip():
            raise UsageError("%compare needs a call of the model, such as: %compare model(x)")
        call, _ = run_and_find_call(self.shell, code, options.pop("model", None), is_cell=cell is not None)
        with call.surroundings():
            return compare(call.model, call.args, kwargs=call.kwargs, **options)


def _split(line: str) -> tuple[dict[str, Any], str]:
    """The leading options, and the Python after them, whose quotes and spaces must stay as they are."""
    options: dict[str, Any] = {}
    while (match := _OPTION.match(line)) and (match[1] or match[2] in _NAMES):
        flag, name, value = match.groups()
        options |= {flag: True} if flag else {_NAMES[name]: value.strip("\"'")}
        line = line[match.end() :]
    return options, line.strip()
