// What every semireg model shares, in the coordinates that inference/target.py describes.
// The one difference is that a random intercept is sampled here, where Python integrates it out.
// stan_program.py puts the families' parts in place of the names that start with a dollar sign.
functions {
  real log_half_t(vector log_value, vector scale) {
    return student_t_lpdf(exp(log_value) | 3, 0, scale) + rows(log_value) * log2() + sum(log_value);
  }
$functions
}
data {
  int<lower=1> family;
  int<lower=0> multi_predictor, n_rows, n_predictors, width, n_aux, n_normal, n_free, n_shrunk, n_scales, n_priors, n_groups;
  vector[n_rows] weights;
  array[n_predictors] vector[n_rows] shift;
  matrix[n_rows, width] design;
  array[n_predictors] vector[width] in_predictor;

  vector[n_free + n_shrunk] origin;
  matrix[n_free + n_shrunk, n_free] free_map;
  matrix[n_free + n_shrunk, n_shrunk] shrunk_map;
  matrix[n_shrunk, n_shrunk] shrunk_root;
  vector[n_shrunk] data_precision, precision_mean;
  array[n_shrunk] int<lower=1> owner;
  vector[n_scales] log_sd, log_sd_spread, log_sd_scale;
  real log_constant;

  matrix[n_priors, width] prior_root;
  vector[n_priors] prior_target;
  vector[n_free + n_shrunk - width - n_normal] aux_scale, scale_powers;

  array[n_groups > 0 ? n_rows : 0] int<lower=1> group;
  vector[n_groups] group_data_precision, group_precision_mean;
  matrix[n_groups, width] group_slope;

$data
}
transformed data {
  int n_theta = n_free + n_shrunk;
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
    vector[n_shrunk] s = inv_sqrt(data_precision + alpha);
    vector[n_shrunk] r = s .* (precision_mean .* s + shrunk_root * shrunk);
    theta += shrunk_map * r;
    target += sum(log(s)) - sum(tau[owner]) - 0.5 * dot_product(alpha, square(r)) + log_half_t(tau, log_sd_scale);
  }
  vector[width] w = head(theta, width);
  vector[n_aux] aux = segment(theta, min(width + 1, n_theta), n_aux);
  if (n_priors > 0) target += -0.5 * dot_self(prior_root * w - prior_target);
  if (n_normal > 0) target += std_normal_lpdf(aux);
  if (rows(aux_scale) > 0) {
    vector[rows(aux_scale)] logs = tail(theta, rows(aux_scale));
    target += log_half_t(logs, aux_scale) + dot_product(scale_powers, logs);
  }

  if (multi_predictor) {
    array[n_predictors] vector[n_rows] eta;
    for (k in 1:n_predictors) eta[k] = shift[k] + design * (w .* in_predictor[k]);
$multi_predictor_calls
  } else {
    vector[n_rows] eta = shift[1] + design * w;
    if (n_groups > 0) {
      vector[n_groups] s = inv_sqrt(group_data_precision + exp(-2 * theta[n_theta]));
      vector[n_groups] b = s .* ((group_precision_mean + group_slope * w) .* s + intercepts);
      target += normal_lpdf(b | 0, exp(theta[n_theta])) + sum(log(s));
      eta += b[group];
    }
$calls
  }
}
