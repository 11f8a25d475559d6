"""Jobs on joblib's workers, under whichever backend is active."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


def in_parallel(
    task: Callable[..., T], jobs: Sequence[tuple[Any, ...]], n_jobs: int
) -> Iterable[T]:
    """Yield `task(*job)` for each job in order, as soon as the backend can give it."""
    if n_jobs == 1:
        return (task(*job) for job in jobs)
    from joblib.parallel import get_active_backend

    # scikit-learn's own versions carry its configuration to the workers.
    parallel = import_module("sklearn.utils.parallel" if "sklearn" in sys.modules else "joblib")

    backend, _ = get_active_backend()
    return_as = "generator" if backend.supports_return_generator else "list"
    return parallel.Parallel(n_jobs, return_as=return_as)(
        parallel.delayed(task)(*job) for job in jobs
    )
