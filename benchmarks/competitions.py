"""Forecasts at 90% of the M1, M3 and Tourism competitions, against statsforecast's AutoETS.

benchmarks/autoets.py must have stored the series first. Each is fitted on its own. Its mean
interval score and absolute error are divided by its mean absolute seasonal difference, averaged
within its group, and divided by the same for AutoETS.
"""

import json
import time

import numpy as np
import pandas as pd
from scipy import stats

import conformal_stats as cs
from benchmarks.autoets import STORE
from benchmarks.measure import duration, header, row
from conformal_stats.prediction.evaluation import interval_scores

LEVEL = 0.9
MONTHS_IN_TOTAL = 12


def groups():
    """The stored series, by competition and frequency."""
    found = {}
    for record in json.loads(STORE.read_text()):
        found.setdefault(f"{record['competition']} {record['frequency']}", []).append(record)
    return found


def formula(record):
    return "y ~ t" if record["period"] == 1 else f"y ~ t + season(t, {record['period']})"


def past(record):
    return pd.DataFrame({"t": np.arange(len(record["past"])), "y": record["past"]})


def forecast_alone(record):
    fit = cs.conformal(formula(record), past(record), time="t")
    return fit.forecast(len(record["future"]), LEVEL)


def forecast_together(records):
    data = pd.concat(past(record).assign(id=number) for number, record in enumerate(records))
    start = time.process_time()
    fit = cs.conformal(formula(records[0]), data, time="t", series="id")
    table = fit.forecast(len(records[0]["future"]), LEVEL)
    return [part for _, part in table.groupby("id")], time.process_time() - start


def judge(records, forecasts):
    """The group's mean scaled interval score and absolute error, and its coverage."""
    lines = []
    for record, forecast in zip(records, forecasts, strict=True):
        history = np.array(record["past"])
        unit = np.abs(history[record["period"] :] - history[: -record["period"]]).mean()
        y = np.array(record["future"])
        fit, lower, upper = (np.array(forecast[name]) for name in ("fit", "lower", "upper"))
        score = interval_scores(lower, upper, y, 1 - LEVEL).mean()
        covered = (lower <= y) & (y <= upper)
        lines.append([score / unit, np.abs(y - fit).mean() / unit, covered.mean()])
    return np.mean(lines, axis=0)


def totals_covered(records):
    """The share of series whose next twelve months' total lies in its interval."""
    covered = []
    for record in records:
        future = {"t": len(record["past"]) + np.arange(MONTHS_IN_TOTAL)}
        fit = cs.conformal(formula(record), past(record), time="t")
        total = fit.total(future, level=LEVEL).iloc[0]
        covered.append(total["lower"] <= sum(record["future"][:MONTHS_IN_TOTAL]) <= total["upper"])
    return np.mean(covered)


def report(only=""):
    yield header(
        "Group",
        "Series",
        "Interval score",
        "With `series`",
        "Absolute error",
        "Coverage",
        "AutoETS covers",
    )
    lines = []
    remarks = []
    for name, records in groups().items():
        if only not in name:
            continue
        start = time.process_time()
        forecasts = [forecast_alone(record) for record in records]
        seconds_alone = time.process_time() - start
        together, seconds_together = forecast_together(records)
        ours, pooled, peer = (judge(records, each) for each in (forecasts, together, records))
        ratios = [ours[0] / peer[0], pooled[0] / peer[0], ours[1] / peer[1]]
        lines.append([len(records), *ratios, ours[2], peer[2]])
        yield row(name, f"{len(records):,}", *(f"{figure:.2f}" for figure in lines[-1][1:]))
        if name == "M3 monthly":
            seconds = [seconds_alone, seconds_together, sum(each["seconds"] for each in records)]
            alone, in_one, theirs = (duration(each / len(records)) for each in seconds)
            remarks = [
                "",
                f"A monthly series of M3 takes {alone} alone, and {in_one} among all in one call. "
                f"AutoETS takes {theirs}.",
                f"The totals of their next {MONTHS_IN_TOTAL} months are covered in "
                f"{totals_covered(records):.0%} of them.",
            ]
    lines = np.array(lines)
    figures = [*stats.gmean(lines[:, 1:4]), *lines[:, 4:].mean(axis=0)]
    yield row("All", f"{lines[:, 0].sum():,.0f}", *(f"{figure:.2f}" for figure in figures))
    yield from remarks
