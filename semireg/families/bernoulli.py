"""A binary outcome, with the logit link."""

from semireg.families.base import FAMILIES, LogLikelihood, StanCode
from semireg.families.binary import Binary
from semireg.families.links import LOGIT, logistic_density, softplus_and_slope
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor


@FAMILIES.register
class Bernoulli(Binary, tag="family.bernoulli"):
    name = "bernoulli"
    link = LOGIT
    ratio = "odds_ratio"
    stan = StanCode(
        "target += -dot_product(weights, log1p_exp(against .* eta));",
        vectors=("against",),
        indices=("event",),
        plain="target += bernoulli_logit_glm_lpmf(event | design, shift, w);",
    )

    def stan_data(self, response: Response) -> dict[str, Array]:
        return {"against": 1 - 2 * response.value, "event": response.value.astype(int)}

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        sign = 2 * response.value - 1
        loss, slope = softplus_and_slope(-sign * eta)
        slope *= sign
        return LogLikelihood(-loss, slope)

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return logistic_density(eta)
