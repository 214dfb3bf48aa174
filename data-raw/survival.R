# Write the tables of R's survival package that the tests and the breast cancer vignette read.
# Usage: Rscript data-raw/survival.R DATA

library(survival)
folder <- file.path(commandArgs(trailingOnly = TRUE)[1], "r")
dir.create(folder, recursive = TRUE, showWarnings = FALSE)

write_table <- function(table, name) {
  names(table) <- gsub(".", "_", names(table), fixed = TRUE)
  write.csv(table, file.path(folder, paste0(name, ".csv")), row.names = FALSE, na = "")
}

write_table(transform(lung, status = status - 1, sex = c("male", "female")[sex]), "lung")
write_table(transform(
  mgus2,
  etime = ifelse(pstat == 1, ptime, futime),
  event = ifelse(pstat == 1, "pcm", ifelse(death == 1, "death", "censored")),
  entry_age_months = 12 * age,
  exit_age_months = 12 * age + futime
), "mgus2")

# The time to recurrence or death. A death without recurrence counts at the date of death.
rotterdam <- transform(rotterdam, rfs = pmax(recur, death), rfstime = ifelse(recur == 1, rtime, dtime))
write_table(rotterdam, "rotterdam")

# As in Royston and Altman (2013): node-positive patients, in months, censored at seven years.
comparable <- function(table, event, above_20, above_50) {
  months <- table$rfstime / 30.4375
  data.frame(
    pid = table$pid, months = pmin(months, 84), event = event * (months <= 84), age = table$age,
    meno = table$meno, size_gt20 = 1 * above_20, size_gt50 = 1 * above_50, nodes = table$nodes,
    er = table$er, pgr = table$pgr, hormon = table$hormon
  )[table$nodes > 0, ]
}
write_table(with(rotterdam, comparable(rotterdam, rfs, size != "<=20", size == ">50")), "rotterdam_ra")
write_table(with(gbsg, comparable(gbsg, status, size > 20, size > 50)), "gbsg_ra")
