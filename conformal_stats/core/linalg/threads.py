"""One BLAS thread, for loops that call numpy's and scipy's routines by turns.

The two packages' wheels each bring a pool of threads, which spin while they wait. Used by turns,
the pools starve each other, and a small mixed model takes 30 times as long.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from threading import current_thread, main_thread
from typing import Any


@cache
def _pools() -> Any:
    # Only the libraries that are loaded by now will be found.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """The limit is the whole process's, so only its main thread may set and lift it."""
    return _pools().limit(limits=1) if current_thread() is main_thread() else nullcontext()
