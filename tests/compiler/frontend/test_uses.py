"""Which of a job's looks at a frozen model count as possible edits."""

import dis
import itertools
from types import SimpleNamespace

import pytest

from compiler.frontend.uses import may_edit


def job(self):
    return self.called(), self.described.dtype, self.edited.weight


@pytest.mark.parametrize("name", ["called", "described", "edited"])
def test_a_load_is_judged_alike_before_and_after_python_specializes_it(name):
    pairs = itertools.pairwise(dis.get_instructions(job))
    load, use = next(pair for pair in pairs if pair[0].argval == name)
    for offset in (load.offset, use.offset - 2):  # Python 3.12 comes to stand at the end of the inline cache.
        frame = SimpleNamespace(f_code=job.__code__, f_lasti=offset, f_lineno=1, f_globals={}, f_back=None)
        assert may_edit(frame, is_generating=True) == (name == "edited")
