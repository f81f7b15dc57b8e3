# Computes the reference values in this directory from its two simulated tables.
# Run here as `Rscript references.R`. Stored with lmerTest 3.1-3, pbkrtest 0.5.2, limma 3.54.1 and
# edgeR 3.40.2.
suppressMessages({library(lmerTest); library(pbkrtest); library(limma); library(edgeR)})
visits <- read.csv("visits.csv", stringsAsFactors = TRUE)
markers <- grep("^m", names(visits), value = TRUE)
results <- list()
record <- function(model, method, marker, name, estimate, std_error, statistic, df, p_value) {
  values <- signif(cbind(estimate, std_error, statistic, df, p_value), 7)
  results[[length(results) + 1]] <<- data.frame(model, method, marker, name, values)
}

random_terms <- c(
  intercept = "(1 | id)",
  slope = "(time | id)",
  crossed = "(1 | id) + (1 | plate)",
  nested = "(time | id) + (1 | family) + (1 | plate)"
)
# The default optimizer stops too early to agree to four digits.
control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10), check.conv.singular = "ignore")
for (model in names(random_terms)) for (marker in markers) {
  rows <- visits[!is.na(visits[[marker]]), ]
  formula <- as.formula(paste(marker, "~ age + group * time +", random_terms[model]))
  # lme4 can stop at a saddle point on the boundary, of which lmerTest warns.
  fit <- tryCatch(lmer(formula, rows, control = control), warning = function(warning) NULL)
  if (is.null(fit)) next
  for (method in c("Satterthwaite", "Kenward-Roger")) {
    x <- coef(summary(fit, ddf = method))[c("groupB", "groupC:time"), ]
    record(model, method, marker, c("group[B]", "group[C]:time"), x[, 1], x[, 2], NA, x[, 3], x[, 5])
    x <- anova(fit, ddf = method)[-1, ]
    record(model, method, marker, rownames(x), NA, NA, x[, "F value"], x$DenDF, x[, "Pr(>F)"])
  }
  variances <- as.data.frame(VarCorr(fit))
  record(model, ifelse(isSingular(fit), "singular", "regular"), marker, "Residual",
         variances$vcov[variances$grp == "Residual"], NA, NA, NA, NA)
}

record_limma <- function(model, fit, columns) {
  fit <- eBayes(fit)
  rows <- seq_len(min(nrow(fit), 30))
  record(model, "limma", rownames(fit)[rows], "group[B]", fit$coefficients[rows, "groupB"],
         (fit$stdev.unscaled[, "groupB"] * sqrt(fit$s2.post))[rows], NA, fit$df.total[rows],
         fit$p.value[rows, "groupB"])
}
record_limma("missing", lmFit(t(visits[markers]), model.matrix(~ age + group, visits)))
table <- read.csv("counts.csv", stringsAsFactors = TRUE)
counts <- t(table[-1])
design <- model.matrix(~ group, table)
fit <- lmFit(sqrt(counts), design)
record_limma("complete", fit)
x <- topTable(eBayes(fit), 2:3, number = Inf, sort.by = "none")[1:30, ]
record("complete", "limma", rownames(x), "group", NA, NA, x$F, NA, x$P.Value)
record_limma("total", lmFit(voom(counts, design), design))
record_limma("tmm", lmFit(voom(calcNormFactors(DGEList(counts)), design), design))
write.csv(do.call(rbind, results), "references.csv", row.names = FALSE, quote = FALSE, na = "")
