from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("playwright") and find_spec("jupyterlab") else ["test_*.py"]
