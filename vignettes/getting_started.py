# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Getting started
#
# How much will a household with an income of 1,000 francs spend on food? A regression gives one
# number, and a textbook interval around it that is right if the errors are normal and of one
# size. A conformal interval needs neither. It asks only that the new household be drawn like the
# old ones.
#
# The data are Ernst Engel's 235 Belgian households of 1857.

# %%
import matplotlib.pyplot as plt
from statsmodels.datasets import engel, randhie

import conformal_stats as cs

households = engel.load_pandas().data
fit = cs.conformal("foodexp ~ income", households)
print(fit.summary())

# %% [markdown]
# The coefficients are those of least squares. The rest comes from predicting each household with
# a fit that has not seen it. Those misses are the *scores*, and new intervals are built from them.
# The last lines are checks, and this fit fails two: we come to them below.
#
# ## Intervals
#
# The level belongs to the question, so one fit serves them all.

# %%
new = {"income": [500, 1000, 2000]}
print(fit.predict(new, level=0.9, classical=True).round())
ax = fit.plot()

# %% [markdown]
# The bands hold the right share of points overall. But they are as wide for the poor as for the
# rich, and the summary's audit has said what that does: the richest fifth is covered far less
# often than the others. The guarantee is an average over households. The summary also named the
# household at the far right, which pulls the line down by itself.
#
# ## A better model buys better intervals
#
# Spending varies in proportion to income, so take logs.

# %%
logged = fit.update("log(foodexp) ~ log(income)")
print(logged.predict(new, level=0.9, back_transform=True).round())
ax = logged.plot(back_transform=True)

# %% [markdown]
# In francs, the interval is now narrow for the poor household and wide for the rich one. Is the
# fit better? `compare` judges both in francs by the *interval score*: the width, plus a penalty for
# each miss.

# %%
table = cs.compare({"raw": fit, "logged": logged}, level=0.9)
print(table[["width", "interval_score", "difference", "difference_se"]].round())
axes = logged.plot_scores(level=0.9)

# %% [markdown]
# The raw fit's score is worse by three standard errors. The logged fit's scores have an even
# spread, and so its coverage is much more even.
#
# ## A whole distribution
#
# The predictive curve stacks the intervals of all levels: cut it at height 0.1 for the 90%
# interval. Its height at a value is a p-value for that value.

# %%
dist = fit.distribution({"income": [1000]})
print(f"p-value for spending 900 francs: {dist.pvalue(900).item():.3f}")
ax = dist.plot(level=0.9)

# %% [markdown]
# ## Counts
#
# The RAND Health Insurance Experiment counted visits to a doctor. We fit on every other row, and
# check on the rest.

# %%
people = randhie.load_pandas().data
visits = cs.conformal("mdvis ~ lncoins + physlm + disea", people[::2], family="poisson")
rest = people[1::2]
sets = visits.predict(rest, level=0.9, classical=True)

conformal = rest["mdvis"].between(sets["lower"], sets["upper"]).mean()
classical = rest["mdvis"].between(sets["classical_lower"], sets["classical_upper"]).mean()
print(f"90% sets cover {conformal:.1%}; the Poisson model's own cover {classical:.1%}")
ax = visits.distribution(rest)[0].plot(level=0.9)

# %% [markdown]
# Visits vary far more than a Poisson law allows, so its own sets fall short. The conformal ones
# start from the same wrong model, and cover. They cover more than the level, since a set takes in
# each whole number entirely or not at all.
#
# ## Exercises
#
# 1. Fit `foodexp ~ 1`. What happens to the coverage in the summary, and to the width?
# 2. Ask `fit.predict` for level 0.999. Read the warning, and find the highest level that 235
#    households support.
# 3. Use `interval="upper-bound"` to find a food budget that 95% of households with 1,000 francs
#    stay under.
# 4. Compare `visits.anova()` with `visits.importance()`. Which of the two can you trust here? The
#    summary says why.
# 5. Give `logged.predict` the argument `interval="confidence"`. Why are those limits so narrow?
#    [Checking a regression](checking_and_reporting.py) explains.

# %% tags=["remove-cell"]
plt.show()
