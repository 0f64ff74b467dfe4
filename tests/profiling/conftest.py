from tests.notebook.conftest import shell  # noqa: F401
