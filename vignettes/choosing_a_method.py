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
# Every choice on this page covers on average. So which should you make? The method decides how the
# rows are used. The model and the score decide how wide the intervals are, and for whom.
#
# ## The method
#
# On small data it matters. We draw 300 data sets of 60 rows, and ask for 90%.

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
# It is the one to use under a shift. Full conformal has the
# same exact guarantee without the waste, but only for least squares. Jackknife+ works for every
# family at about the price of one fit, and so is the default. cv+ is for learners that must refit.
#
# ## Width that follows x
#
# Engel's richer households vary more. Here are four ways to let the intervals know.

# %%
households = engel.load_pandas().data
households["third"] = pd.qcut(households["income"], 3, labels=["poor", "middle", "rich"])
plain = cs.conformal("foodexp ~ income", households, seed=1)
fits = {
    "plain": plain,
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
axes = comparison.plot()

# %% [markdown]
# The plain fit over-covers the poor and under-covers the rich. Each remedy evens that out, and
# lowers the interval score, which charges for both width and misses. `by` alone *guarantees* each
# group. `scale` and a family with the right variance also give whole distributions, which `cqr`
# does not.

# %%
_, pair = plt.subplots(1, 2, figsize=(10.5, 3.6), sharey=True, layout="constrained")
for ax, name in zip(pair, ("scale", "cqr"), strict=True):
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
# guarantee is for a row drawn like them, not for a new firm or a later year.
#
# ## Any learner
#
# When the shape of the mean is unknown, a flexible learner can find it.

# %%
rng = np.random.default_rng(1)
x = rng.uniform(-3, 3, (1500, 2))
rows = pd.DataFrame({"a": x[:, 0], "b": x[:, 1]})
rows["y"] = 3 * np.sin(2 * rows["a"]) + 2 * (rows["b"] > 0) + rng.normal(size=1500)

line = cs.conformal("y ~ a + b", rows[:750], seed=1)
learners = {
    "line": line,
    "splines": line.update("y ~ ns(a, 7) + ns(b, 7)"),
    "boosting": line.update(learner=GradientBoostingRegressor()),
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
# 2. Combine `scale` with `by` on Engel's data. Does the interval score improve further?
# 3. Add `PID`, party identification, to the voters' model. How does the share of two-label sets
#    change?

# %% tags=["remove-cell"]
plt.show()
