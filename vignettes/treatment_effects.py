# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Treatment effects
#
# The treatment helps on average. Did it help *this* person? We see only one of a unit's two
# potential outcomes, $Y(1)$ or $Y(0)$. The other must be predicted from the opposite arm, whose
# units are different: a distribution shift, with the propensity score giving the weights.
#
# ## An observational study
#
# In this simulation, units with a larger $x$ are treated more often and gain more, $2 + x$ on
# average. We keep both outcomes, to check the answers, but the fit sees only `y`.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import randhie

import conformal_stats as cs

study = cs.designs.confounded(4000, seed=1)
effects = cs.treatment_effects("y ~ x", study, treatment="t", seed=1)
print(effects.summary(level=0.8))
ax = effects.plot(level=0.8)

# %% [markdown]
# The treated gain more than the controls would, and over half of all units have an interval above
# 0. The arms' effective sizes are well under their counts, which is the cost of the weights. In
# return, the arms' gap in $x$ falls from over a standard deviation to almost nothing.


# %%
def coverage(effects, study):
    table = effects.predict(level=0.8)
    return (study["y1"] - study["y0"]).between(table["lower"], table["upper"]).mean()


print(f"the 80% intervals hold {coverage(effects, study):.1%} of the true effects")

# %% [markdown]
# ## The mean effect
#
# The true mean effect is 2. The plain difference between the arms is far off, since the treated
# have a larger $x$. `average` corrects for that twice, by the outcome's model and by the
# propensity, and one right model is enough.

# %%
print(f"plain difference: {study.groupby('t')['y'].mean().diff().iloc[-1]:.2f}")
models = {
    "both right": ("y ~ x", "~ x"),
    "outcome wrong": ("y ~ 1", "~ x"),
    "propensity wrong": ("y ~ x", "~ 1"),
    "both wrong": ("y ~ 1", "~ 1"),
}
averages = {}
for name, (formula, propensity) in models.items():
    fitted = cs.treatment_effects(formula, study, "t", propensity=propensity, seed=1)
    averages[name] = fitted.average().loc["all"]
print(pd.DataFrame(averages).T.round(2))

# %% [markdown]
# ## New units
#
# For someone not yet treated, both outcomes are unknown, and the interval is much wider.

# %%
new = {"x": [-1.5, 0, 1.5]}
print(effects.counterfactual(new, outcome=1, population="all", level=0.8).round(1))
print(effects.predict(new, level=0.8).round(1))

# %% [markdown]
# ## Hidden confounding
#
# Suppose that the treated would have done better anyway, for reasons that $x$ does not hold. No
# data can reveal that. We can only allow for it, by a radius $\rho$ between the two arms' laws of
# an outcome. The next study has a true radius of 0.1.

# %%
hidden = cs.designs.confounded(8000, seed=2, rho=0.1)
for rho in (0, 0.02, 0.1):
    allowing = cs.treatment_effects("y ~ x", hidden, "t", rho=rho, seed=1)
    print(f"rho = {rho:<4}: coverage {coverage(allowing, hidden):.1%}")

# %% [markdown]
# Ignoring the confounding loses coverage. The true radius restores it with room to spare, since it
# guards against the worst confounder of that size, and this one is milder.
#
# To choose $\rho$, think of odds. If a hidden factor changes the odds of treatment by at most
# $\Gamma$, the KL radius is at most $\frac{\Gamma - 1}{\Gamma + 1}\log\Gamma$. `sensitivity` turns
# the question round, and gives each unit the largest radius that its conclusion can bear.

# %%
bearable = effects.sensitivity(level=0.8)
gammas = np.linspace(1, 3, 41)
shares = [(bearable > (gamma - 1) / (gamma + 1) * np.log(gamma)).mean() for gamma in gammas]
_, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
ax.plot(gammas, shares)
ax.set(xlabel="distortion of the odds, Γ", ylabel="share whose interval excludes 0", ylim=0)
print(f"at Γ = 1: {shares[0]:.0%}; at Γ = 2: {shares[20]:.0%}")

# %% [markdown]
# ## A caution
#
# Coverage is an average over all units. It need not hold among those picked *because* their
# interval excludes 0. Take a treatment that does nothing at all:

# %%
placebo = cs.treatment_effects("y0 ~ x", study, "t", seed=1).predict(level=0.8)
picked = (placebo["lower"] > 0) | (placebo["upper"] < 0)
print(f"{picked.mean():.0%} of the intervals exclude 0")

# %% [markdown]
# That is the promised share of misses, and every one of those "findings" is false.

# %% [markdown]
# ## Real data
#
# The RAND Health Insurance Experiment counted visits to a doctor. We compare free care with plans
# under which patients paid a share. The rows are person-years and carry no person's identity, so
# the standard errors, which take them as independent, are too small.

# %%
people = randhie.load_pandas().data.eval("free = lncoins == 0 and idp == 0")
health = "mdvis ~ physlm + disea + hlthg + hlthf + hlthp"
insurance = cs.treatment_effects(health, people, "free", family="poisson", seed=1)
report = insurance.summary(level=0.8)
print(report.average.round(2))
print(report.effects.round(2))

# %% [markdown]
# Free care clearly adds visits on average. But people differ so much that an interval for one
# person's effect is many times as wide as that mean, and few exclude 0.
#
# ## Exercises
#
# 1. The true propensity is $1/(1 + e^{-x})$. Pass it as a function. What changes in the summary?
# 2. Fit the wrong outcome model `y ~ 1`, first as it is and then with `propensity="~ x"`. Which
#    one covers, and why?
# 3. Find the $\Gamma$ at which fewer than a tenth of the units still exclude 0.
# 4. Look at `report.balance`. Why is there so little for the weights to do?

# %% tags=["remove-cell"]
plt.show()
