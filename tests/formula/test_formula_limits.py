"""Each limit refuses within two seconds of processor time and 2 GB of address space."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

# A formula, the table it is fitted to, and what the error must say.
CASES = {
    "text id": ("y ~ id", "long", "5,000. The widest term is 'id'"),
    "id through a dot": ("y ~ .", "long", "y ~ . - id"),
    "integer id": ("y ~ factor(number)", "long", "1,000,000 columns"),
    "cells": ("y ~ factor(site)", "long", "2,000,000,000 cells"),
    "spline cells": ("y ~ ns(number, df=4000)", "long", "2,000,000,000 cells"),
    "spline columns": ("y ~ bs(x0, df=1e9)", "wide", "limit is 5,000"),
    "patsy spline columns": ("y ~ cr(x0, df=1000000000)", "wide", "limit is 5,000"),
    "degree": ("y ~ poly(x0, 1e9, raw=TRUE)", "wide", "limit is 5,000"),
    "degree of several": ("y ~ poly(x0, x1, x2, degree=50)", "wide", "limit is 5,000"),
    "sequence": ("y ~ I(x0 %in% 1:1e12)", "wide", "1,000,000 values"),
    "intervals": ("y ~ cut(x0, 1e9)", "wide", "from 2 to 5,000"),
    "remainders": ("y ~ I(x0" + " %% 2" * 5000 + ")", "wide", "too deep"),
    "crossed factors": ("y ~ factor(x0):factor(x1)", "wide", "10,000 columns"),
    "many factors": ("y ~ " + ":".join(f"(x{i} > 0)" for i in range(12)), "wide", "limit of 8"),
    "power": ("y ~ (" + "+".join(f"x{i}" for i in range(40)) + ")^20", "wide", "5,000 columns"),
    "stars": ("y ~ " + "*".join(f"x{i}" for i in range(40)), "wide", "5,000 columns"),
    "dots": ("y ~ .^2", "wide", "5,000 columns"),
    "length": ("y ~ " + "x0 + " * 20_000 + "x0", "wide", "limit is 100,000"),
    "brackets": ("y ~ " + "(" * 51 + "x0" + ")" * 51, "wide", "over 50 deep"),
    "calls": ("y ~ " + "abs(" * 5000 + "x0" + ")" * 5000, "wide", "over 50 deep"),
    "signs": ("y ~ " + "-" * 5000 + "x0", "wide", "over 50 deep"),
    "signs in a call": ("y ~ I(" + "-" * 5000 + "x0)", "wide", "too deep"),
}
SCRIPT = """
import json, resource, sys, time
import numpy as np, pandas as pd
import conformal_stats as cs

rng, number = np.random.default_rng(0), np.arange(10**6)
long = pd.DataFrame({"y": rng.random(10**6), "number": number, "site": number % 3000})
long["id"] = [f"u{i}" for i in range(10**6)]
wide = pd.DataFrame(rng.normal(size=(100, 200))).add_prefix("x").assign(y=rng.random(100))
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
results = {}
for name, (formula, table, _) in json.load(sys.stdin).items():
    start, message = time.process_time(), "It was fitted."
    try:
        cs.conformal(formula, {"long": long, "wide": wide}[table])
    except cs.ConformalError as error:
        message = str(error)
    results[name] = message, time.process_time() - start
print(json.dumps(results))
"""


def test_each_limit_refuses_quickly():
    command = [sys.executable, "-c", SCRIPT]
    output = subprocess.check_output(command, input=json.dumps(CASES), text=True)
    results = json.loads(output)
    for name, (_, _, expected) in CASES.items():
        message, seconds = results[name]
        assert expected in message, name
        assert seconds < 2, name
