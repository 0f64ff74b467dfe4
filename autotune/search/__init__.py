"""The two-level search: each kernel alone, then the whole model. The only importer of Optuna."""
