"""The `%profile` magic."""

from IPython.core.magic import Magics, magics_class


@magics_class
class ProfileMagics(Magics):
    pass
