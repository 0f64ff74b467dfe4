"""The notebook: magics, live progress and report cards. The only importer of IPython."""
