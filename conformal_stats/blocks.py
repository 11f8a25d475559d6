"""Long work, cut into pieces that fit the cache, report their progress and go to workers."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from itertools import pairwise
from threading import current_thread, main_thread
from typing import Any, TypeVar

import numpy as np

from conformal_stats.arrays import Ints

# --------------------------------------------------------------------------------------------------
# Long work, cut into pieces that fit the cache and report their progress.

T = TypeVar("T")

CELLS = 1 << 17
PATIENCE_SECONDS = 1.5

_in_loop: ContextVar[bool] = ContextVar("in_progress_loop", default=False)


def blocks(rows: int, width: int, label: str | None = None) -> Iterable[slice]:
    """Cut `rows` rows of `width` cells into slices. With a label, show progress."""
    # Wide matrices still need a few rows at a time, or products run at memory speed.
    step = max(CELLS // max(width, 1), min(256, 32 * CELLS // max(width, 1)), 1)
    pieces = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return progress(pieces, len(pieces), label) if label and len(pieces) > 1 else pieces


def progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield the items, and report progress once the outermost loop has run for a while."""
    if _in_loop.get():
        yield from items
        return
    start = time.monotonic()
    bar = None
    _in_loop.set(True)
    try:
        for done, item in enumerate(items, 1):
            yield item
            seconds = time.monotonic() - start
            if bar is not None:
                bar.update()
            elif done < total and seconds > PATIENCE_SECONDS:
                bar = _start_bar(label, done, total, seconds)
    finally:
        _in_loop.set(False)
        if bar is not None:
            bar.close()


def _start_bar(label: str, done: int, total: int, seconds: float) -> Any:
    """A bar in a terminal. A log or a notebook cannot redraw one, and gets a single line."""
    from tqdm import tqdm

    bar = tqdm(total=total, initial=done, desc=label, leave=False, disable=None)
    if bar.disable:
        remaining = math.ceil(seconds * (total - done) / done)
        print(f"{label}: {done:,} of {total:,} done, about {remaining:,} s to go", file=sys.stderr)
    return bar


def members(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each integer code, in increasing order, with the positions that hold it."""
    if len(codes) == 0:
        return
    least = int(codes.min())
    # Sorting a small integer type is a radix sort.
    shifted = (codes - least).astype(np.min_scalar_type(int(codes.max()) - least))
    order = shifted.argsort(kind="stable")
    ordered = shifted[order]
    starts = (ordered[1:] != ordered[:-1]).nonzero()[0] + 1
    for start, stop in pairwise([0, *starts.tolist(), len(order)]):
        yield least + int(ordered[start]), order[start:stop]


# --------------------------------------------------------------------------------------------------
# Jobs on joblib's workers, under whichever backend is active.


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


# --------------------------------------------------------------------------------------------------
# One BLAS thread, for loops that call numpy's and scipy's routines by turns.
#
# The two packages' wheels each bring a pool of threads, which spin while they wait. Used by turns,
# the pools starve each other, and a small mixed model takes 30 times as long.


@cache
def _pools() -> Any:
    # Only the libraries that are loaded by now will be found.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """The limit is the whole process's, so only its main thread may set and lift it."""
    return _pools().limit(limits=1) if current_thread() is main_thread() else nullcontext()
