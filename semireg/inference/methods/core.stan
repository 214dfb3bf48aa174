// What every semireg model shares, in the coordinates that inference/target.py describes.
// The one difference is that random effects are sampled here, where Python integrates them out.
// stan_program.py puts the families' parts in place of the names that start with a dollar sign.
functions {
  real log_half_t(vector log_value, vector scale) {
    return student_t_lpdf(exp(log_value) | 3, 0, scale) + rows(log_value) * log2() + sum(log_value);
  }

  // As Covariance.factor. Effect i correlates with the effects from block_start[i] on.
  matrix covariance_factor(vector values, array[] int block_start) {
    int size = num_elements(block_start), place = size;
    matrix[size, size] result = rep_matrix(0, size, size);
    for (i in 1:size) {
      real rest = exp(values[i]);
      for (j in block_start[i]:(i - 1)) {
        place += 1;
        result[i, j] = rest * tanh(values[place]);
        rest /= cosh(values[place]);
      }
      result[i, i] = rest;
    }
    return result;
  }

  // As Moments.given: the effects that standard normal values stand for, with their prior and Jacobian.
  // Each row of data_precision is a group's matrix, flattened.
  vector effects_lp(matrix factor, data matrix data_precision, vector score, vector normals) {
    int size = rows(factor), groups = rows(data_precision);
    matrix[groups, size] pulled = to_matrix(score, groups, size) * factor;
    array[size, size] vector[groups] root;
    array[size] vector[groups] solved;
    matrix[groups, size] spherical;
    for (i in 1:size) {
      vector[groups] rest = col(pulled, i);
      for (j in 1:i) {
        vector[groups] entry = data_precision * to_vector(col(factor, i) * col(factor, j)');
        for (k in 1:(j - 1)) entry -= root[i, k] .* root[j, k];
        if (j < i) {
          root[i, j] = entry ./ root[j, j];
          rest -= root[i, j] .* solved[j];
        } else {
          root[i, i] = sqrt(1 + entry);
        }
      }
      solved[i] = rest ./ root[i, i];
    }
    for (back in 1:size) {
      int i = size + 1 - back;
      vector[groups] rest = solved[i] + segment(normals, (i - 1) * groups + 1, groups);
      for (j in (i + 1):size) rest -= root[j, i] .* solved[j];
      solved[i] = rest ./ root[i, i];
      spherical[:, i] = solved[i];
      target += std_normal_lpdf(solved[i]) - sum(log(root[i, i]));
    }
    return to_vector(spherical * factor');
  }
$functions
}
data {
  int<lower=1> family;
  int<lower=0> is_plain;  // rows count once and have no random effects, and the family has a quicker form for that
  int<lower=0> multi_predictor, n_rows, n_predictors, width, n_aux, n_normal, n_free, n_shrunk, n_scales, n_priors;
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
  int<lower=0> n_logs, n_correlations;
  array[n_logs] int<lower=1> log_places;
  vector[n_logs] log_scale, scale_powers;
  array[n_correlations] int<lower=1> correlation_places;
  vector[n_correlations] beta_shapes;

  int<lower=0> n_bends, n_funnel, n_axes;
  matrix[n_bends, n_free + n_shrunk] bend_to_moves;
  vector[n_bends] bend_centre, bend_noise;
  matrix[n_free + n_shrunk, n_bends] bend_slopes;
  array[n_funnel] int<lower=1> funnel_places;
  vector[n_funnel] funnel_centre;
  matrix[n_axes, n_free] funnel_axes;
  matrix[n_free + n_shrunk, n_axes] funnel_to_theta;
  matrix[n_axes, n_funnel] funnel_shares;
  vector[n_axes] funnel_prior_share;

  // The groupings' arrays are joined, and the sparse matrices are in compressed rows.
  int<lower=0> n_groupings, n_effects, n_entries, n_links;
  array[n_groupings] int<lower=1> groups, dimension, covariance_start, covariance_size;
  array[sum(dimension)] int<lower=1> block_start;
  int<lower=0> n_precisions;
  vector[n_precisions] effect_precision;
  vector[n_effects] effect_score;
  matrix[n_effects, width] effect_score_slope;
  vector[n_entries] entry_values;
  array[n_entries] int<lower=1> entry_columns;
  array[n_entries > 0 ? n_predictors * n_rows + 1 : 0] int<lower=1> entry_starts;
  vector[n_links] link_values;
  array[n_links] int<lower=1> link_columns;
  array[n_links > 0 ? groups[1] * dimension[1] + 1 : 0] int<lower=1> link_starts;

$data
}
transformed data {
  int n_theta = n_free + n_shrunk;
}
parameters {
  vector[n_free] free;
  vector[n_shrunk] shrunk;
  vector[n_scales] scales;
  vector[n_effects] effects;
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
  if (n_bends > 0) {
    vector[n_bends] move = bend_to_moves * theta - bend_centre;
    theta += bend_slopes * ((1 + bend_noise) .* log((exp(2 * move) + bend_noise) ./ (1 + bend_noise)) / 2 - move);
  }
  if (n_axes > 0) {
    vector[n_axes] variance = 1 + funnel_shares * expm1(2 * (theta[funnel_places] - funnel_centre));
    vector[n_axes] stretch = inv_sqrt(funnel_prior_share + (1 - funnel_prior_share) ./ variance);
    theta += funnel_to_theta * ((stretch - 1) .* (funnel_axes * free));
    target += sum(log(stretch));
  }
  vector[width] w = head(theta, width);
  vector[n_aux] aux = segment(theta, min(width + 1, n_theta), n_aux);
  if (n_priors > 0) target += -0.5 * dot_self(prior_root * w - prior_target);
  if (n_normal > 0) target += std_normal_lpdf(aux);
  if (n_logs > 0) target += log_half_t(theta[log_places], log_scale) + dot_product(scale_powers, theta[log_places]);
  for (k in 1:n_correlations) {
    target += -2 * beta_shapes[k] * log(cosh(theta[correlation_places[k]])) - lbeta(0.5, beta_shapes[k]);
  }

  // The largest grouping comes last, since its effects are standardised given the others.
  vector[n_effects] b = rep_vector(0, n_effects);
  int last = n_effects, last_precision = n_precisions;
  for (back in 1:n_groupings) {
    int k = n_groupings + 1 - back;
    int size = groups[k] * dimension[k];
    int first = last - size + 1;
    vector[size] score = effect_score[first:last] + effect_score_slope[first:last] * w;
    if (k == 1 && n_links > 0) {
      score += csr_matrix_times_vector(size, n_effects - size, link_values, link_columns, link_starts, b[last + 1:]);
    }
    b[first:last] = effects_lp(
      covariance_factor(segment(theta, covariance_start[k], covariance_size[k]),
                        segment(block_start, sum(dimension[1:k]) - dimension[k] + 1, dimension[k])),
      to_matrix(effect_precision[(last_precision - size * dimension[k] + 1):last_precision],
                groups[k], dimension[k] * dimension[k]),
      score, effects[first:last]);
    last -= size;
    last_precision -= size * dimension[k];
  }

  if (multi_predictor) {
    array[n_predictors] vector[n_rows] eta;
    for (k in 1:n_predictors) eta[k] = shift[k] + design * (w .* in_predictor[k]);
    if (n_entries > 0) {
      vector[n_predictors * n_rows] random =
        csr_matrix_times_vector(n_predictors * n_rows, n_effects, entry_values, entry_columns, entry_starts, b);
      for (k in 1:n_predictors) eta[k] += segment(random, (k - 1) * n_rows + 1, n_rows);
    }
$multi_predictor_calls
  } else if (is_plain) {
$plain_calls
  } else {
    vector[n_rows] eta = shift[1] + design * w;
    if (n_entries > 0) eta += csr_matrix_times_vector(n_rows, n_effects, entry_values, entry_columns, entry_starts, b);
$calls
  }
}
