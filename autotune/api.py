"""`nbtune.compile` and `nbtune.autotune`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.config import ConfigStore, StoredChooser
from autotune.fleet.address import cluster_address, probe
from autotune.search.budget import Limits
from autotune.search.tuning import LocalTuning
from autotune.session import Example, Session
from compiler.engine.settings import Settings
from compiler.narrow.formats import Precision
from compiler.support.errors import UsageError

if TYPE_CHECKING:
    from autotune.search.archive import Archive
    from compiler.frontend.jobs.job import Job


def compile(
    model: Any = ...,
    inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    freeze: bool = False,
    strict: bool = False,
    executor: str = "auto",
    target: str | None = None,
    disable: Iterable[str] = (),
    compile_after: int = 2,
    max_plans: int = 16,
    up_to: Any = None,
    precision: str | None = None,
    max_error: float | None = None,
) -> Any:
    """Compile a model, check it against eager, and return a drop-in replacement with a `report`.

    Args:
        model: A module, a function, or an object that holds modules, such as a pipeline. It stays eager, and shares its
            state with the result. Left out, the result is a decorator.
        inputs: An example: a tensor, a tuple of arguments or a dict of keywords. Left out, the first call is.
        kwargs: Keywords that go with the example.
        config: A tuned-config file to read. Left out, the one in the user's cache folder.
        freeze: Compute once what depends only on the weights. An edit that torch cannot see needs `refresh()`.
        strict: Make a kernel that fails an error, not a fallback.
        executor: "auto", or "interpreter" to run the generated kernels on CPU tensors.
        target: Also build every kernel for this GPU ("sm75" to "sm120", or "gfx942"), which need not be present.
        disable: Names of fusions to leave off.
        compile_after: How many calls of new sizes, or of another new kind, run eagerly before one is compiled.
        max_plans: How many plans are kept. The least recently used gives way.
        up_to: The largest call, given as `inputs` is. Every size up to it is ready when this returns.
        precision: The narrowest format that linear layers may take: "float8", "int8" or "int4". It needs `freeze`.
        max_error: The relative distance from the full-precision answer that this may cost. Left out, 0.05.
    """
    narrow = Precision.of(precision, max_error, freeze)
    settings = Settings(freeze, strict, executor, target, option_names(disable), compile_after, max_plans, narrow)
    return _start(model, settings, inputs, kwargs, up_to, lambda: plain_session(config))


def autotune(
    model: Any = ...,
    inputs: Any = None,
    budget: float | str | None = 60,
    trials: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    freeze: bool = False,
    strict: bool = False,
    executor: str = "auto",
    target: str | None = None,
    disable: Iterable[str] = (),
    compile_after: int = 2,
    max_plans: int = 16,
    workers: str = "local",
    storage: Any = None,
    up_to: Any = None,
    precision: str | None = None,
    max_error: float | None = None,
) -> Any:
    """Compile a model, then search for its fastest kernels and fusions. An interrupt returns the best so far.

    Args:
        budget: The search's wall time, builds included: seconds, or text such as "90s" or "2m".
            None leaves only `trials` as the limit.
        trials: The most candidates to time.
        config: A tuned-config file. Only what it lacks is searched, and the results are written to it.
        workers: Where trials run: "local"; "ray", for each kind of GPU in the usual Ray cluster; or a cluster's
            address, such as "ray://head:10001".
        storage: An Optuna storage or a database's URL, which gets a copy of every trial.

    The other arguments are those of `compile`.
    """
    narrow = Precision.of(precision, max_error, freeze)
    settings = Settings(freeze, strict, executor, target, option_names(disable), compile_after, max_plans, narrow)
    limits = Limits.of(budget, trials)
    require_local(narrow, workers)
    return _start(model, settings, inputs, kwargs, up_to, lambda: tuning_session(config, limits, workers, storage))


def _start(model: Any, settings: Settings, inputs: Any, kwargs: Any, up_to: Any, session: Callable[[], Session]) -> Any:
    example = example_of(inputs, kwargs)
    largest = largest_of(up_to, example, kwargs)

    def run(model: Any) -> Any:
        return session().run(model, replace(settings, workspaces={}), example, largest)

    return run if model is ... else run(model)


def plain_session(config: str | os.PathLike[str] | None) -> Session:
    return Session(StoredChooser(ConfigStore.open(config, must_exist=True)), None)


def tuning_session(config: str | os.PathLike[str] | None, limits: Limits, workers: str, storage: Any) -> Session:
    chooser, archive = StoredChooser(ConfigStore.open(config)), open_archive(storage)
    if (address := cluster_address(workers)) is None:
        return Session(chooser, LocalTuning(limits, archive))
    probe(address)
    from autotune.fleet.tuning import FleetTuning

    return Session(chooser, FleetTuning(address, limits, archive))


def new_job(
    name: str,
    names: Callable[[], Mapping[str, Any]],
    search: Mapping[str, Any],
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Job:
    """The job of a cell or a script. `search` has the arguments that only `autotune` takes, or none for no search."""
    from compiler.frontend.jobs.job import Job

    if search:
        limits = Limits.of(search.get("budget", 60), search.get("trials"))
        session = tuning_session(config, limits, search.get("workers", "local"), search.get("storage"))
    else:
        session = plain_session(config)
    session.join(job := Job(settings_of(**options), names), name)
    return job


def settings_of(precision: str | None = None, max_error: float | None = None, **options: Any) -> Settings:
    return Settings(**options, precision=Precision.of(precision, max_error, options.get("freeze", False)))


def require_local(precision: Precision | None, workers: str) -> None:
    if precision and cluster_address(workers) is not None:
        raise UsageError("precision is chosen on the model's own GPU, with its real weights. Leave out workers.")


def open_archive(storage: object) -> Archive | None:
    if storage is None:
        return None
    from autotune.search.archive import Archive  # Optuna takes most of a second to import.

    return Archive(storage)


def example_of(inputs: Any, kwargs: object) -> Example | None:
    if inputs is None and kwargs is None:
        return None
    keywords = _keywords({} if kwargs is None else kwargs, "kwargs")
    if isinstance(inputs, Mapping):
        if twice := sorted(_keywords(inputs, "inputs").keys() & keywords.keys()):
            raise UsageError(f"{twice[0]!r} is in both inputs and kwargs. Give it once.")
        return (), {**inputs, **keywords}
    # A named tuple or a list is more often one argument than several.
    return (inputs if type(inputs) is tuple else () if inputs is None else (inputs,)), keywords


def largest_of(up_to: Any, example: Example | None, kwargs: Mapping[str, Any] | None) -> Example | None:
    """The call that `up_to` describes. It takes the example's `kwargs`, except those that it gives itself."""
    if (largest := example_of(up_to, None)) is None:
        return None
    args, own = largest
    return args or (example[0] if example and kwargs and own.keys() <= kwargs.keys() else ()), {**(kwargs or {}), **own}


def _keywords(given: object, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"{what} should map keywords to values. To pass it as one argument, write inputs=(value,).")
    return dict(given)


def option_names(disable: object) -> frozenset[str]:
    names = [disable] if isinstance(disable, str) else list(disable) if isinstance(disable, Iterable) else [disable]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"disable is {disable!r}. Give the names of fusions, such as disable=['epilogue'].")
    return frozenset(map(str, names))
