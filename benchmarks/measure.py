"""Data, clocks and tables for the benchmarks."""

import gc
import time
import tracemalloc

import numpy as np
import pandas as pd


def formula(p=10):
    return "y ~ " + " + ".join(f"x{j}" for j in range(p))


def frames(n, family="gaussian", p=10, new=None):
    """Rows to fit, and as many new ones unless `new` says otherwise."""
    rng = np.random.default_rng(n)

    def draw(rows):
        x = rng.normal(size=(p, rows))
        eta = 0.5 + np.full(p, 0.6 / np.sqrt(p)) @ x
        y = {
            "gaussian": lambda: rng.normal(eta),
            "poisson": lambda: rng.poisson(np.exp(eta)),
            "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-eta))),
            "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
            "negative_binomial": lambda: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        }[family]()
        return pd.DataFrame({f"x{j}": column for j, column in enumerate(x)} | {"y": y})

    return draw(n), draw(new or n)


def seconds(work, setup=tuple, budget=1.5):
    """The best of repeated runs. `setup` makes fresh arguments, so that no cache helps."""
    best, began, runs = np.inf, time.perf_counter(), 0
    gc.collect()
    while runs < 200:
        arguments = setup()
        start = time.perf_counter()
        work(*arguments)
        best, runs = min(best, time.perf_counter() - start), runs + 1
        # A first run may pay for imports, so only a slow one stands alone.
        if time.perf_counter() - began > budget and (runs > 1 or best > 5):
            break
    return best


def peak_bytes(work, setup=tuple):
    """The most memory that one run allocates, beyond its input."""
    arguments = setup()
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"


def duration(value):
    return f"{figure(value)} s" if value >= 1 else f"{figure(1000 * value)} ms"


def memory(value):
    return f"{figure(value / 1e6)} MB"


def row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*cells):
    return row(*cells) + "\n" + row(*["---"] * len(cells))
