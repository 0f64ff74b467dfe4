"""The `%profile` and `%%profile` magics."""

import re
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from compiler.support.errors import UsageError
from notebook_ext.magic_line import split_line
from notebook_ext.silencing import output_can_be_silenced

if TYPE_CHECKING:
    from autotune.profiling import Profile

_ONCE = re.compile(r"--once(?!\S)")


@magics_class
class ProfileMagics(Magics):
    @output_can_be_silenced
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def profile(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> "Profile":
        """Show where time and memory go: by source line, by module and by kernel. Compiles nothing.

            %profile model(x)
            result = %profile model(x)

            %%profile
            hidden = encoder(x)
            y = decoder(hidden)

        The code runs once, in your namespace. If it is one call of a model, or builds a model and ends by calling
        it, that call is then repeated for timing, and what the repeats change in tensors and variables is undone.

        --once    Repeat nothing: profile the single run of all the code.
        """
        from notebook_ext.profiling.running import run_and_profile  # It imports torch.

        assert self.shell is not None
        once, line, unknown = split_line(line, _ONCE)
        if unknown or (cell is not None and line):
            raise UsageError(f"Unknown option {unknown or line.split()[0]!r}. The only one is --once.")
        if not (line if cell is None else cell).strip():
            raise UsageError("There is nothing to profile. Give a call, such as `%profile model(x)`.")
        scope = self.shell.user_ns if local_ns is None else local_ns
        return run_and_profile(self.shell, line, cell, scope, bool(once))
