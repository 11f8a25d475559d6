# Writes r_data.csv, r_values.csv and r_examples.csv. Run it in this folder: Rscript r_reference.R
suppressMessages({library(MASS); library(nnet); library(car); library(statmod); library(survey); library(survival)
                  library(sandwich); library(lme4); library(mgcv)})
set.seed(1)
n <- 150
d <- data.frame(x = round(rnorm(n), 3), h = sample(c("p", "q", "r"), n, TRUE),
                year = sample(1990:2020, n, TRUE), w = round(runif(n, 0.5, 3), 2),
                t = round(runif(n, 0.5, 2), 2), n = sample(5:30, n, TRUE), c = rep(1:30, 5))
eta <- 0.4 * d$x + 0.3 * (d$h == "q") + (d$year - 2005)^2 / 500
d$number <- round(eta + rnorm(n), 3)
d$amount <- round(rgamma(n, 4, 4 / exp(eta)), 3)
d$count <- rnbinom(n, 2, mu = 3 * exp(eta) * d$t)
d$claims <- round(rgamma(n, rpois(n, exp(eta))), 3)
d$event <- rbinom(n, 1, plogis(eta))
d$successes <- rbinom(n, d$n, plogis(eta + rnorm(n, 0, 0.5)))
d$grade <- findInterval(eta + rlogis(n), c(-0.5, 0.5, 1.5))
write.csv(d, "r_data.csv", row.names = FALSE)

values <- NULL
note <- function(family, response, variant, figure, numbers) {
  values <<- rbind(values, data.frame(family, response, variant, figure,
                                      numbers = paste(signif(numbers, 9), collapse = " ")))
}
tight <- glm.control(1e-13, 200)
# The raw cube is the product's task. R is given orthogonal polynomials, whose last one has the same test.
terms <- c(plain = "x * h", weights = "x * h", offset = "x * h + offset(log(t))", scaled = "x + poly(year, 3)")
families <- list(
  gaussian = list("number", gaussian()), gamma = list("amount", Gamma("log")),
  inverse_gaussian = list("amount", inverse.gaussian("log")),
  tweedie = list("claims", tweedie(var.power = 1.5, link.power = 0)),
  poisson = list("count", poisson()), quasipoisson = list("count", quasipoisson()),
  negative_binomial = list("count", NULL), binomial = list("event", binomial()),
  quasibinomial = list("event", quasibinomial()),
  binomial = list("cbind(successes, n - successes)", binomial()),
  quasibinomial = list("cbind(successes, n - successes)", quasibinomial()))

for (i in seq_along(families)) for (variant in names(terms)) {
  name <- names(families)[i]
  response <- families[[i]][[1]]
  if (variant == "weights" && grepl("^(quasi)?binomial", name)) next
  formula <- as.formula(paste(response, "~", terms[variant]))
  d$prior <- if (variant == "weights") d$w else 1
  family <- families[[i]][[2]]
  aic <- NULL
  if (is.null(family)) {
    found <- glm.nb(formula, d, weights = prior, control = tight)
    family <- negative.binomial(found$theta)
    aic <- AIC(found)
  }
  fit <- glm(formula, family, d, weights = prior, control = tight)
  is_known <- name %in% c("poisson", "binomial", "negative_binomial")
  table <- coef(summary(fit, dispersion = if (is_known) 1))
  add <- function(figure, numbers) note(name, response, variant, figure, numbers)
  add("deviances", c(fit$null.deviance, fit$deviance))
  if (!grepl("quasi|tweedie", name)) add("aic", if (is.null(aic)) AIC(fit) else aic)
  if (variant == "scaled") {
    add("tests", table[c(2, 5), 3:4])
    next
  }
  add("table", table)
  # car and rstudent take a negative binomial's dispersion as unknown.
  if (name != "negative_binomial") add("rstudent", head(rstudent(fit), 8))
  add("hatvalues", head(hatvalues(fit), 8))
  add("vif", suppressMessages(vif(fit)))
  add("vcov", vcov(fit, dispersion = if (is_known) 1)[2, ])
  if (variant != "offset") for (type in paste0("HC", 0:3)) add(type, sqrt(diag(vcovHC(fit, type))))
  if (is_known) {
    add("drop1", unlist(drop1(fit, test = "Chisq", scale = 1)[-1, 4:5]))
    first <- anova(fit, test = "Chisq", dispersion = 1)[-1, ]
    add("type 1", c(first$Deviance, first[[5]]))
    if (name != "negative_binomial") add("type 2", unlist(Anova(fit, test.statistic = "LR")[, c(1, 3)]))
  } else {
    add("drop1", unlist(tail(t(suppressWarnings(drop1(fit, test = "F"))[-1, ]), 2)))
    add("type 1", unlist(anova(fit, test = "F")[-1, 5:6]))
    add("type 2", unlist(Anova(fit, test.statistic = "F")[1:3, 3:4]))
  }
}

for (variant in c("plain", "weights")) {
  d$prior <- if (variant == "weights") d$w else 1
  s <- summary(lm(number ~ x * h, d, weights = prior))
  note("gaussian", "number", variant, "lm", c(s$sigma, s$r.squared, s$adj.r.squared, s$fstatistic[1]))
  fit <- lm(number ~ x * h, d, weights = prior)
  note("gaussian", "number", variant, "cooks.distance", head(cooks.distance(fit), 8))
  note("gaussian", "number", variant, "sums of squares", c(anova(fit)[1:3, 2], Anova(fit)[1:3, 1]))
}

for (variant in c("plain", "offset", "scaled")) {
  formula <- as.formula(paste("factor(grade) ~", terms[variant]))
  fit <- polr(formula, d, Hess = TRUE, control = list(reltol = 1e-15, ndeps = rep(1e-5, if (variant == "scaled") 7 else 8)))
  table <- coef(summary(fit))
  add <- function(figure, numbers) note("ordinal", "grade", variant, figure, numbers)
  add("aic", AIC(fit))
  if (variant == "scaled") add("statistics", table[c(1, 4), 3]) else add("errors", table[, 1:2])
  if (variant == "offset") next
  fit <- nnet::multinom(formula, d, Hess = TRUE, reltol = 1e-15, maxit = 1000, trace = FALSE)
  s <- summary(fit)
  add <- function(figure, numbers) note("multinomial", "grade", variant, figure, numbers)
  add("aic", AIC(fit))
  if (variant == "scaled") add("statistics", t((s$coefficients / s$standard.errors)[, c(2, 5)]))
  else add("errors", c(t(s$coefficients), t(s$standard.errors)))
}

# Survey weights, with and without clusters.
for (variant in c("sampling", "sampled clusters")) {
  design <- svydesign(if (variant == "sampling") ~1 else ~c, weights = ~w, data = d)
  for (i in c(1, 2, 6, 9, 11)) {
    response <- families[[i]][[1]]
    fit <- svyglm(as.formula(paste(response, "~ x * h")), design, family = families[[i]][[2]], control = tight)
    note(sub("quasi", "", names(families)[i]), response, variant, "table", coef(summary(fit)))
  }
  fit <- svyolr(factor(grade) ~ x * h, design, control = list(reltol = 1e-15, ndeps = rep(1e-5, 8)))
  note("ordinal", "grade", variant, "errors", coef(summary(fit))[, 1:2])
}

fit <- polr(factor(grade) ~ x * h, d, n, Hess = TRUE, control = list(reltol = 1e-15, ndeps = rep(1e-5, 8)))
note("ordinal", "grade", "frequency", "errors", coef(summary(fit))[, 1:2])

# Censored times, with many ties.
response <- "Surv(ceiling(4 * amount), event)"
for (name in c("weibull", "lognormal", "cox")) for (variant in c("plain", "offset", "scaled")) {
  formula <- as.formula(paste(response, "~", terms[variant]))
  fit <- if (name == "cox") coxph(formula, d, eps = 1e-11) else survreg(formula, d, dist = name, rel.tolerance = 1e-12)
  table <- if (name == "cox") coef(summary(fit))[, -2] else summary(fit)$table
  add <- function(figure, numbers) note(name, response, variant, figure, numbers)
  add("aic", AIC(fit))
  if (variant == "scaled") add("tests", table[c("x", "poly(year, 3)3"), 3:4]) else add("table", table)
  add("concordance", concordance(fit)$concordance)
  if (name == "cox" && variant != "scaled") add("cox.zph", cox.zph(fit)$table[, c(1, 3)])
  if (name == "cox" && variant == "scaled") add("global cox.zph", cox.zph(fit)$table["GLOBAL", 1])
  if (variant == "plain") add("deviances", -2 * fit$loglik)
  if (variant == "plain") add("type 1", unlist(anova(fit)[-1, c(2, if (name == "cox") 4 else 5)]))
}

fit <- glm(event ~ x * h, binomial, d, control = tight)
note("binomial", "event", "plain", "labels", c(concordance(fit)$concordance, mean((d$event - fitted(fit))^2)))
write.csv(values, "r_values.csv", row.names = FALSE)

# Textbook examples, on R's own data.
examples <- NULL
keep <- function(figure, numbers) {
  examples <<- rbind(examples, data.frame(figure, numbers = paste(signif(numbers, 9), collapse = " ")))
}
fit <- lm(prestige ~ income + education, Duncan)
keep("Duncan", c(hatvalues(fit), rstudent(fit), cooks.distance(fit)))
keep("minister", outlierTest(fit)$bonf.p)
boys <- as.data.frame(nlme::Oxboys)
flat <- lmer(height ~ age + (1 | Subject), boys, REML = FALSE)
sloped <- lmer(height ~ age + (age | Subject), boys, REML = FALSE)
keep("Oxboys", c(anova(flat, sloped)$Chisq[2], anova(flat, lm(height ~ age, boys))$Chisq[2], AIC(sloped)))
keep("Oxboys leverage", head(hatvalues(update(sloped, REML = TRUE)), 9))
fit <- gam(prestige ~ s(income, bs = "cr") + s(women, bs = "cr") + education, data = Prestige, method = "REML")
keep("smooths", summary(fit)$s.table[, 2:4])
write.csv(examples, "r_examples.csv", row.names = FALSE)
