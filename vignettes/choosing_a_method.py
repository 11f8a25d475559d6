# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Choosing a method
#
# Start from the kind of data that you have. Each line gives what to write in
# `cs.conformal(formula, data, ...)`, and most lines combine.
#
# | The response is | Write | Read |
# |---|---|---|
# | Continuous | `"y ~ x + z"`, and nothing more | [Getting started](getting_started.py) |
# | Skewed, or uneven in spread | `scale="auto"` | [Sharper](sharper_intervals.py) |
# | Positive, with errors in proportion | `family="gamma"`, or `"log(y) ~ x"` | Below |
# | A count | `family="poisson"`, with any `exposure="years"` | [Counts](counts.py) |
# | Successes out of `n` | `family="binomial", trials="n"` | [Labels](proportions_and_labels.py) |
# | A share with no `n` | `bounds=(0, 1)`, or `"qlogis(y) ~ x"` | [Manual](../responses.md) |
# | One of two labels | `family="binomial"` | Below |
# | One of several | `family="multinomial"` or `"ordinal"` | [Labels](proportions_and_labels.py) |
# | An amount with exact zeros | `family="tweedie"` | [Manual](../responses.md) |
# | A time that may be censored | `"Surv(time, status) ~ x"` | [Survival](survival.py) |
#
# | The predictors | Write | Read |
# |---|---|---|
# | Are many for the rows | `"y ~ .", penalty="ridge"` | [Sharper](sharper_intervals.py) |
# | Have effects that bend | `"y ~ s(x) + z"` | Below |
# | Interact in unknown ways | `learner=GradientBoostingRegressor()` | Below |
# | Mark groups that must each be covered | `by="g"`, or `by="~ age + sex"` | Below |
# | Fed a model trained elsewhere | `"y ~ 0 + offset(predicted)"` | [Manual](../analysis.md) |
#
# | The new rows are | Write | Read |
# |---|---|---|
# | Repeated measures of new subjects | `cluster="subject"` | [Clusters](clustered_data.py) |
# | More measures of the same subjects | `(1 \| subject)` | [Clusters](clustered_data.py) |
# | Later in a time series | `time="date"` | [Forecasting](forecasting.py) |
# | From a shifted population | `fit.under_shift(target)` | [Shift](distribution_shift.py) |
#
# The last table matters most, since it decides whether the intervals cover at all. If new rows are
# drawn like the fitted ones, every choice in the first two covers on average. Those decide how wide
# the intervals are, and for whom, and `cs.compare` judges between them.
#
# ## The method
#
# The method decides how the rows are used, and the call picks one that suits it. On small data it
# matters. We draw 300 data sets of 60 rows, and ask for 90%.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingRegressor
from statsmodels.datasets import anes96, engel, grunfeld

import conformal_stats as cs

methods = ("jackknife+", "split", "cv+", "full")
models = {method: {"formula": "y ~ z + w", "method": method} for method in methods}
study = cs.coverage_study(cs.designs.Linear(n=60), models, reps=300, level=0.9, seed=1)
iid = study.replicates.query("scenario == 'iid'").groupby("model", sort=False)
print(iid[["coverage", "width"]].agg(["mean", "std"]).round(3))

# %% [markdown]
# All four cover. Split has half the rows for each job, and must round its ranks outward, so its
# intervals are the widest and vary most from one data set to the next.
#
# | Method | Proven coverage at 90% | It is the default |
# |---|---|---|
# | `"jackknife+"` | 80% | For a plain regression, where it costs about one fit |
# | `"cv+"` | A little under 80% | With `learner`, `scale`, a penalty, several labels or `"cqr"` |
# | `"split"` | 90% | With a formula as `by` |
# | `"full"` | 90% | Never. It wastes no rows, but is only for least squares |
#
# Keep the default, unless you must be able to quote the level as a theorem.
#
# ## Width that follows x
#
# Engel's richer households vary more. Here are five ways to let the intervals know.

# %%
households = engel.load_pandas().data
households["third"] = pd.qcut(households["income"], 3, labels=["poor", "middle", "rich"])
plain = cs.conformal("foodexp ~ income", households, seed=1)
fits = {
    "plain": plain,
    "auto": plain.update(scale="auto"),
    "scale": plain.update(scale="~ log(income)"),
    "cqr": plain.update(score="cqr"),
    "by": plain.update(by="third"),
    "gamma": plain.update("foodexp ~ log(income)", family="gamma"),
}


def coverage_by_third(fit):
    held_out = fit.predict(level=0.9)
    covered = households["foodexp"].between(held_out["lower"], held_out["upper"])
    return covered.groupby(households["third"], observed=True).mean()


print(pd.DataFrame({name: coverage_by_third(fit) for name, fit in fits.items()}).round(2))
comparison = cs.compare(fits, level=0.9)
print(comparison[["width", "interval_score"]].round())
axes = comparison.plot()

# %% [markdown]
# The plain fit over-covers the poor and under-covers the rich. Each remedy evens that out, and
# lowers the interval score, which charges for both width and misses. `scale="auto"` needs no
# guess at how the spread varies, so try it first. `by` alone *guarantees* each group. All but `cqr`
# also give whole distributions. On your own data, `fit.audit()` says whether a remedy is needed.

# %%
_, pair = plt.subplots(1, 2, figsize=(10.5, 3.6), sharey=True, layout="constrained")
for ax, name in zip(pair, ("auto", "cqr"), strict=True):
    fits[name].plot(levels=(0.5, 0.9), ax=ax).set_title(name)

# %% [markdown]
# If you know how precise each row is, say so with `weights`. In Grunfeld's investment data, a
# firm's errors grow with its value.

# %%
firms = grunfeld.load_pandas().data.eval("precision = 1 / value")
unweighted = cs.conformal("invest ~ value + capital", firms)
both = {"unweighted": unweighted, "weighted": unweighted.update(weights="precision")}
print(cs.compare(both, level=0.9)[["coverage", "width", "interval_score"]].round(2))

# %% [markdown]
# The weighted fit has the better score. Mind that these rows are 11 firms over 20 years: the
# guarantee is for a row drawn like them, not for a new firm, which needs `cluster`, or a later
# year, which needs `time`.
#
# ## Effects that bend
#
# When the shape of the mean is unknown, a smooth `s(x)` or a flexible learner can find it.

# %%
rng = np.random.default_rng(1)
x = rng.uniform(-3, 3, (1500, 2))
rows = pd.DataFrame({"a": x[:, 0], "b": x[:, 1]})
rows["y"] = 3 * np.sin(2 * rows["a"]) + 2 * (rows["b"] > 0) + rng.normal(size=1500)

line = cs.conformal("y ~ a + b", rows[:750], seed=1)
learners = {
    "line": line,
    "smooths": line.update("y ~ s(a) + s(b)"),
    "boosting": line.update(learner=GradientBoostingRegressor(n_estimators=60)),
}
print(cs.compare(learners, rows[750:], level=0.9)[["coverage", "width", "crps"]].round(2))

# %% [markdown]
# The three cover alike, and the two that can bend need about half the width.
#
# ## Labels
#
# For a binary response the answer is a set of labels. Two labels mean that the model cannot tell.
# These are voters in the 1996 American National Election Study.

# %%
voters = anes96.load_pandas().data
voters["choice"] = voters["vote"].map({0: "Clinton", 1: "Dole"})
votes = cs.conformal("choice ~ selfLR + age + income", voters, family="binomial")
print(votes.predict({"selfLR": [2, 5, 7], "age": 45, "income": 18}, level=0.9).round(2))

# %% [markdown]
# `selfLR` runs from liberal to conservative. The ends get one label, and the middle gets both.
#
# ## Exercises
#
# 1. Repeat the first study with `n=500`. How much of the difference between methods is left?
# 2. Combine `scale="auto"` with `by` on Engel's data. Does the interval score improve further?
# 3. Add `PID`, party identification, to the voters' model. How does the share of two-label sets
#    change? Does `cs.compare`, which ranks labels by their probabilities, prefer the larger model?

# %% tags=["remove-cell"]
plt.show()
