"""The `%compare` magic."""

from IPython.core.magic import Magics, magics_class


@magics_class
class CompareMagics(Magics):
    pass
