// Every semireg model, in the coordinates that numerics/target.py describes.
// The one difference is that a random intercept is sampled here, where Python integrates it out.
functions {
  real log_half_t(vector log_value, vector scale) {
    return student_t_lpdf(exp(log_value) | 3, 0, scale) + rows(log_value) * log2() + sum(log_value);
  }
}
data {
  int<lower=1, upper=5> family;  // bernoulli, ordinal, gaussian, poisson, negbinomial
  int<lower=0> n_rows, width, n_aux, n_free, n_shrunk, n_scales, n_priors, n_groups;
  vector[n_rows] y, weights, shift;
  matrix[n_rows, width] design;

  vector[n_free + n_shrunk] origin;
  matrix[n_free + n_shrunk, n_free] free_map;
  matrix[n_free + n_shrunk, n_shrunk] shrunk_map;
  matrix[n_shrunk, n_shrunk] shrunk_root;
  vector[n_shrunk] strength, pull;
  array[n_shrunk] int<lower=1> owner;
  vector[n_scales] log_sd, log_sd_spread, log_sd_scale;
  real log_constant;

  matrix[n_priors, width] prior_root;
  vector[n_priors] prior_target;
  real<lower=0> aux_scale;

  array[n_groups > 0 ? n_rows : 0] int<lower=1> group;
  vector[n_groups] group_strength, group_pull;
  matrix[n_groups, width] group_slope;
}
transformed data {
  int n_theta = n_free + n_shrunk;
  vector[n_rows] against = 1 - 2 * y;
  vector[n_rows] weighted_y = weights .* y;
  real log_factorials = family > 3 ? dot_product(weights, lgamma(y + 1)) : 0;
  // Ordinal classes: the cutpoint on each side of a row, and the weight with which that side counts.
  int n_ordinal = family == 2 ? n_rows : 0;
  array[n_ordinal] int below, above;
  vector[n_ordinal] has_below, has_above;
  vector[n_aux] inside = zeros_vector(n_aux);
  for (i in 1:n_ordinal) {
    int level = to_int(y[i]);
    below[i] = max(level, 1);
    above[i] = min(level, n_aux) + 1;
    has_below[i] = weights[i] * (level > 0);
    has_above[i] = weights[i] * (level <= n_aux);
    if (level > 0 && level <= n_aux) inside[level] += weights[i];
  }
}
parameters {
  vector[n_free] free;
  vector[n_shrunk] shrunk;
  vector[n_scales] scales;
  vector[n_groups] intercepts;
}
model {
  vector[n_theta] theta = origin + free_map * free;
  target += log_constant;
  if (n_scales > 0) {
    vector[n_scales] tau = log_sd + log_sd_spread .* scales;
    vector[n_shrunk] alpha = exp(-2 * tau[owner]);
    vector[n_shrunk] s = inv_sqrt(strength + alpha);
    vector[n_shrunk] r = s .* (pull .* s + shrunk_root * shrunk);
    theta += shrunk_map * r;
    target += sum(log(s)) - sum(tau[owner]) - 0.5 * dot_product(alpha, square(r)) + log_half_t(tau, log_sd_scale);
  }
  vector[width] w = head(theta, width);
  vector[n_aux] aux = segment(theta, min(width + 1, n_theta), n_aux);
  if (n_priors > 0) target += -0.5 * dot_self(prior_root * w - prior_target);
  if (n_theta > width) target += log_half_t(tail(theta, n_theta - width), rep_vector(aux_scale, n_theta - width));

  vector[n_rows] eta = shift + design * w;
  if (n_groups > 0) {
    vector[n_groups] s = inv_sqrt(group_strength + exp(-2 * theta[n_theta]));
    vector[n_groups] b = s .* ((group_pull + group_slope * w) .* s + intercepts);
    target += normal_lpdf(b | 0, exp(theta[n_theta])) + sum(log(s));
    eta += b[group];
  }

  if (family == 1) {
    target += -dot_product(weights, log1p_exp(against .* eta));
  } else if (family == 2) {
    vector[n_aux + 1] cuts = append_row(0, cumulative_sum(exp(aux)));
    target += dot_product(inside, log1m_exp(-exp(aux))) - dot_product(has_below, log1p_exp(cuts[below] - eta))
              - dot_product(has_above, log1p_exp(eta - cuts[above]));
  } else if (family == 3) {
    target += -0.5 * exp(-2 * aux[1]) * dot_product(weights, square(y - eta))
              - sum(weights) * (aux[1] + 0.5 * log(2 * pi()));
  } else if (family == 4) {
    target += dot_product(weighted_y, eta) - dot_product(weights, exp(eta)) - log_factorials;
  } else {
    real r = exp(-aux[1]);
    vector[n_rows] odds = eta + aux[1];
    target += dot_product(weights, lgamma(y + r)) - sum(weights) * lgamma(r) - log_factorials
              + dot_product(weighted_y, odds) - dot_product(weighted_y + r * weights, log1p_exp(odds));
  }
}
