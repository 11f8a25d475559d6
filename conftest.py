"""What the tests and the docstring examples share."""

import os

# Test processes run side by side, and their matrices are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs


@pytest.fixture(autouse=True)
def _examples_and_figures(doctest_namespace):
    doctest_namespace.update(cs=cs, np=np, pd=pd)
    yield
    plt.close("all")
