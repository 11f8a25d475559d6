# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Totals and reference ranges
#
# A prediction interval is for one new row. An insurer wants the sum of many, and a laboratory wants
# a range that holds nearly everyone. Neither follows from prediction intervals.
#
# ## What will they need in all?
#
# The RAND Health Insurance Experiment counted each person's visits to a doctor in a year. We fit
# 500 people, and predict the total of 500 others.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from statsmodels.datasets import randhie

import conformal_stats as cs

people = randhie.load_pandas().data


def study(seed):
    drawn = people.sample(1000, random_state=seed)
    return cs.conformal("mdvis ~ disea + physlm + lncoins", drawn[:500], "poisson"), drawn[500:]


fit, new = study(1)
print(fit.total(new, level=0.9).round())
print(f"They made {new['mdvis'].sum():,} visits.")

# %% [markdown]
# There are two tempting ways to do without `total`. Add up the ends of the rows' intervals, or add
# up a draw from each row's distribution, many times. Let us repeat the study, and try all three.


# %%
def three_ways(fit, new):
    sums = fit.distribution(new).sample(200, seed=1).sum()
    return {
        "sum of intervals": fit.predict(new, 0.9)[["lower", "upper"]].sum().tolist(),
        "sum of draws": sums.quantile([0.05, 0.95]).tolist(),
        "total": fit.total(new, level=0.9)[["lower", "upper"]].iloc[0].tolist(),
    }


lines = []
for seed in range(300):
    fit, new = study(seed)
    truth = new["mdvis"].sum()
    for way, (lower, upper) in three_ways(fit, new).items():
        lines.append({"way": way, "coverage": lower <= truth <= upper, "width": upper - lower})
print(pd.DataFrame(lines).groupby("way", sort=False).mean().round(2))

# %% [markdown]
# The sum of intervals supposes that everyone is extreme at once. The sum of draws supposes that the
# fit is exact. But its mean came from 500 people too, and that error is the same for every new row.
# It is as large as all their own errors together, so the draws are too narrow by about √2.
#
# `by` gives a total for each group. Here `physlm` marks a physical limitation.

# %%
print(fit.total(new.query("physlm in (0, 1)"), by="physlm", level=0.9).round())

# %% [markdown]
# ## A range for nearly everyone
#
# These are 442 patients with diabetes (Efron, Hastie, Johnstone and Tibshirani 2004). What range
# holds the blood pressure of 90% of such patients, given their age?

# %%
patients = load_diabetes(as_frame=True, scaled=False).frame
pressure = cs.conformal("bp ~ age", patients, method="split", seed=1)
ages = pd.DataFrame({"age": np.arange(20, 80)})
plain = pressure.predict(ages, level=0.9)
sure = pressure.predict(ages, level=0.9, confidence=0.95)

_, ax = plt.subplots(layout="constrained")
ax.scatter(patients["age"], patients["bp"], s=8, color="grey")
ax.fill_between(ages["age"], plain["lower"], plain["upper"], alpha=0.25, label="90% on average")
ax.plot(ages["age"], sure[["lower", "upper"]], "--", color="C1", label=["90%, 95% sure", None])
ax.set(xlabel="age", ylabel="mean blood pressure")
ax.legend()

# %% [markdown]
# The dashed range is a *tolerance interval*. To see what it buys, take the RAND people as a whole
# population, so that we can count how much of it each range holds. The response is an index of
# chronic disease, with its ties broken at random.

# %%
index = people["disea"] + np.random.default_rng(1).random(len(people))
contents = {"prediction": [], "tolerance": []}
for seed in range(500):
    fit = cs.conformal("disea ~ 0", {"disea": index.sample(200, random_state=seed)})
    for name, confidence in (("prediction", None), ("tolerance", 0.95)):
        line = fit.predict({"id": [1]}, 0.9, confidence=confidence).iloc[0]
        contents[name].append(index.between(line["lower"], line["upper"]).mean())
contents = pd.DataFrame(contents)
print(pd.DataFrame({"mean content": contents.mean(), "at least 90%": (contents >= 0.9).mean()}))

# %%
ax = contents.plot.hist(bins=30, alpha=0.6, xlabel="share of the population in the range")
ax.axvline(0.9, color="grey", linestyle="--")

# %% [markdown]
# A prediction interval holds 90% on average, so about half of all laboratories would hold less. A
# tolerance interval is wider, and at most one laboratory in twenty falls short.
#
# ## Exercises
#
# 1. Predict the total of 10 people, and of 10,000. Does the width grow as their number, or as its
#    root? Why does the answer change?
# 2. Fit `log(mdvis + 1)` by least squares. Compare the sum of `predict(new, back_transform=True)`
#    with the `fit` of `total`. Which is nearer the truth, and why?
# 3. Ask for a range that holds 99% with 95% confidence. How many patients does the warning ask for?
# 4. Add `by="sex"` to the fit of blood pressure. What does it now promise, and at what price?

# %% tags=["remove-cell"]
plt.show()
