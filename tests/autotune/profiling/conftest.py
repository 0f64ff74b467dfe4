from tests.notebook_ext.conftest import shell  # noqa: F401
