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
# p-value is above 0.1.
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
# They do not, by far, and the classical sets are too small. The conformal ones cover more than the
# level, as sets of whole numbers do: each end takes in a whole count, and nobody falls below 0.
# The Poisson's tests of coefficients are void here too. `family="quasipoisson"` scales them, and
# keeps the same sets.
#
# ## Why the score is a quantile
#
# The textbook score for counts is Pearson's, $(y - \hat\mu)/\sqrt{\hat\mu}$. It also covers on
# average. But compare the two scores among people with like means:

# %%
pearson = fit.update(score="pearson")
scores = {"quantile": fit, "pearson": pearson}
people_by_mean = test.assign(mean=pd.cut(sets["fit"], [0, 2, 3, 4, 6, np.inf]))
by_mean = {name: each.evaluate(people_by_mean, 0.9, by="mean") for name, each in scores.items()}
print(pd.DataFrame({name: table["coverage"] for name, table in by_mean.items()}).round(2))

# %% [markdown]
# Pearson's score fails the people with high means. It puts 5% of all people below their sets, and
# someone with a low mean cannot score low, even with no visit. So the whole 5% falls on those with
# high means, whose sets leave out 0, although many of them see no doctor.
#
# The default score asks instead where a count lies in a *working law*: a negative binomial around
# the fitted mean, with as much extra variance as the data show. A count is a whole step of that
# law, so it gets a random place within its step. Now a 0 can score low for anyone, and the lower
# tail is shared by all. The law need not be right for the sets to cover. If it is near right, so
# is each person's whole distribution:

# %%
groups = people_by_mean["mean"]
zeros = {name: each.distribution(test).cdf(0) for name, each in scores.items()}
zeros["observed"] = test["mdvis"] == 0
shares = pd.DataFrame(zeros).groupby(groups, observed=True).mean()
ax = shares.plot.bar(rot=0, xlabel="fitted mean", ylabel="share with no visit")

# %% [markdown]
# The random places depend only on the rows' values and on `seed`, so a fit repeats exactly. The
# sets are a little wider than Pearson's, but their interval score, which charges for both width
# and misses, is lower:

# %%
scores["negative binomial"] = fit.update(family="negative_binomial")
table = cs.compare(scores, test, level=0.9)
print(table[["coverage", "width", "interval_score", "crps"]].round(2))

# %% [markdown]
# The negative binomial family adds little, since the working law already has its variance.
#
# ## When the means grow
#
# The same score carries a right model to rows with larger means than any that were fitted. Here
# the counts are truly Poisson, and the new rows' means are about ten times as large.

# %%
design = cs.designs.poisson
right = cs.conformal("y ~ z + w", design.draw(2000, seed=1), family="poisson")
shifted = design.draw(2000, seed=2, shifted=True)
for score in ("residual", "pearson", "quantile"):
    coverage = right.update(score=score).evaluate(shifted)["coverage"].item()
    print(f"{score}: 95% sets cover {coverage:.1%}")

# %% [markdown]
# Residuals grow with the mean, so old ones are too small. Pearson's scores keep their variance,
# but not their shape: small counts are skewed, and large ones are not. A place in the true law is
# uniform at every mean.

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
