# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Counts
#
# How many times will this person see a doctor next year? The answer is a set of whole numbers, and
# a Poisson regression's own set is usually too small.
#
# ## A Poisson fit
#
# The data are from the RAND Health Insurance Experiment. We fit on half of the rows.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import randhie

import conformal_stats as cs

people = randhie.load_pandas().data
train, test = people[::2], people[1::2]
fit = cs.conformal("mdvis ~ lncoins + idp + physlm + disea", train, family="poisson")

pair = pd.DataFrame(
    {"lncoins": [4.6, 0], "idp": 0, "physlm": [0, 1], "disea": [5, 30]}, index=["well", "ill"]
)
print(fit.predict(pair, level=0.9, classical=True).round(1))
axes = fit.distribution(pair).plot(level=0.9)

# %% [markdown]
# `size` counts the values in the set, and the filled bars are those values: the counts whose
# p-value is above 0.1. The default score divides each miss by $\sqrt{\hat\mu}$, so the set grows
# with the mean.
#
# ## Overdispersion
#
# A Poisson count has a variance equal to its mean. Do these?

# %%
print(f"variance over mean: {fit.model.pearson_chi2 / fit.model.df_resid:.1f}")
sets = fit.predict(test, level=0.9, classical=True)
for name, prefix in (("conformal", ""), ("classical", "classical_")):
    covered = test["mdvis"].between(sets[prefix + "lower"], sets[prefix + "upper"])
    print(f"{name} 90% sets cover {covered.mean():.1%}")

# %% [markdown]
# They do not, by far. The conformal sets cover anyway, because the scores are as overdispersed as
# the data. But covering on average is not covering everyone:

# %%
print(fit.summary(level=0.9).coverage.round(2))

# %% [markdown]
# Those with the highest means are covered least. Many of them see no doctor at all, which a
# spread of $\sqrt{\hat\mu}$ makes look impossible. The negative binomial's variance,
# $\mu + \alpha\mu^2$, is nearer the truth.

# %%
wider = fit.update(family="negative_binomial")
print(wider.summary(level=0.9).coverage.round(2))
table = cs.compare({"poisson": fit, "negative binomial": wider}, test, level=0.9)
print(table[["coverage", "width", "interval_score", "crps"]].round(2))

# %% [markdown]
# The worst group is better off, and the interval score, which charges for both width and misses,
# is a little lower. What remains is the equal tails: 5% of all people must fall below their sets,
# and only those with high means can. A symmetric set, or an upper bound, has no such duty.

# %%
high = test[wider.predict(test)["fit"] > 3.35]
for kind in ("equal-tailed", "symmetric", "upper-bound"):
    print(f"{kind}: {wider.evaluate(high, 0.9, kind)['coverage'].item():.1%} of the high means")

# %% [markdown]
# ## Exposure
#
# When rows were watched for different times, model the rate. `exposure` names the column, and new
# rows must give theirs. Here claims are simulated at 2 a year for town drivers and 1 for others.

# %%
rng = np.random.default_rng(1)
policies = pd.DataFrame({"area": rng.choice(["town", "country"], 2000)})
policies["years"] = rng.uniform(0.5, 6, 2000)
policies["claims"] = rng.poisson(policies["years"] * np.where(policies["area"] == "town", 2, 1))

rates = cs.conformal("claims ~ area", policies, family="poisson", exposure="years")
print(np.exp(rates.params).round(2))
print(rates.predict({"area": ["town", "town"], "years": [1, 5]}, level=0.9).round(1))
ax = rates.plot("years")

# %% [markdown]
# The fit finds a base rate near 1 and a ratio near 2. Five years have five times the mean of one,
# but far less than five times the set.
#
# ## Exercises
#
# 1. Refit the visits with `score="residual"`. How do the two people's sets change, and why?
# 2. Use `by="physlm"` after rounding that column, and check each group with `evaluate(by=...)`.
# 3. Leave `exposure` out of the claims model. Does it still cover? What does it cost?

# %% tags=["remove-cell"]
plt.show()
