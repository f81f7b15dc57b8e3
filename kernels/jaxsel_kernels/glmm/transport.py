"""A change of variables that makes all effects but the markers' nearly standard normal.

Under a Gaussian approximation of the likelihood, each block of effects is drawn from its
distribution given the markers, the variances and the blocks before it, with the blocks after it
integrated out. The blocks are the groups, the trend, the covariates, the matched sets, the
subjects' effects and the process. The noise in those draws is the new variable. It is centred
where the data are strong, and noncentred where they are weak. The approximation affects only the
speed, since densities use the exact likelihood.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.cpu import compute_log1p
from jaxsel_kernels.glmm.model import GLMM, Position, Rows
from jaxsel_kernels.likelihoods import WorkingResponse
from jaxsel_kernels.linalg import eigh
from jaxsel_kernels.lmm.covariance import VarianceRatios


class Noise(NamedTuple):
    """The new variables, by block. A block that the model lacks is empty."""

    terms: tuple[Float[Array, " _"], ...]
    sets: Float[Array, " sets"]
    subjects: Float[Array, "components subjects"]
    process: Float[Array, " process_rows"]

    @classmethod
    def create_zeros(cls, model: GLMM) -> Self:
        """Return the noise at which each block is at its conditional mean."""
        covariance, dtype = model.covariance, model.response.dtype
        subject_count = covariance.layout.n_subjects
        component_count = covariance.spec.random_intercept + covariance.slope_count
        return cls(
            terms=tuple(jnp.zeros(len(columns), dtype) for columns in model.terms),
            sets=jnp.zeros(subject_count * covariance.spec.matched, dtype),
            subjects=jnp.zeros((component_count, subject_count), dtype),
            process=jnp.zeros(model.response.size * (model.process is not None), dtype),
        )


class Effects(NamedTuple):
    """The linear predictor, the effects as standard normal ``latents``, and the terms' ``coef``.

    ``log_det`` is -2 times the log Jacobian of the latents by the noise.
    """

    predictor: Rows
    latents: tuple[Array, ...]
    log_det: Array
    coef: tuple[Array, ...] = ()


class Evaluation(NamedTuple):
    """The log density of the response, the noise and the position, and the values behind it."""

    log_density: Float[Array, ""]
    marker_predictor: Rows
    predictor: Rows
    term_coef: tuple[Array, ...]


class TermApproximation(NamedTuple):
    """The eigendecomposition of a term's information, and its rotated ``adjusted`` columns.

    Both have the later blocks integrated out, at the variances to which they were tuned.
    """

    information: Float[Array, " size"]
    rotation: Float[Array, "size size"]
    adjusted: Float[Array, "size rows"]


class Transport(NamedTuple):
    """The map from noise to effects. It covers the first ``len(terms)`` of the model's terms."""

    working: WorkingResponse
    subject_grams: Float[Array, "q q subjects"]
    process: Any
    terms: tuple[TermApproximation, ...]

    @classmethod
    def build(cls, model: GLMM, working: WorkingResponse, position: Position) -> Self:
        """Build the map for a working response, and for variances near ``position``."""
        design, weights = model.effect_design, working.weights
        grams = model.covariance.layout.sum_by_subject(weights * design[:, None] * design)
        transport = cls(working, grams, model.process and model.process.bind_weights(weights), ())
        for columns in model.terms:
            adjusted, roots = jax.vmap(partial(transport.adjust_column, model, position))(columns)
            information, rotation = eigh(roots @ roots.T)
            term = TermApproximation(jnp.maximum(information, 0), rotation, rotation.T @ adjusted)
            transport = transport._replace(terms=(*transport.terms, term))
        return transport

    def adjust_column(self, model: GLMM, position: Position, column: Rows) -> tuple[Rows, Array]:
        """Return a column less its penalized fit by the effects, and a root of its information.

        The root stacks the weighted residuals and the latents, so it involves no cancellation.
        """
        homogeneous = self._replace(working=self.working._replace(values=jnp.zeros_like(column)))
        effects = homogeneous.apply(model, position, column, Noise.create_zeros(model))
        weighted = jnp.sqrt(self.working.weights) * effects.predictor
        return effects.predictor, jnp.hstack([weighted, *map(jnp.ravel, effects.latents)])

    def apply(self, model: GLMM, position: Position, predictor: Rows, noise: Noise) -> Effects:
        """Add every block's effects to ``predictor``, which holds the offset and the markers."""
        latents, coef, log_det = list[Array](), list[Array](), jnp.zeros((), position.dtype)
        variances = model.get_term_variances(position)
        for index, term in reversed(list(enumerate(self.terms))):
            sd, pivots = jnp.sqrt(variances[index]), 1 + variances[index] * term.information
            means = sd * (term.adjusted @ self.compute_scores(predictor)) / pivots
            latents.append(means + noise.terms[index] @ term.rotation * jax.lax.rsqrt(pivots))
            coef.insert(0, sd * (term.rotation @ latents[-1]))
            predictor += coef[0] @ model.terms[index]
            log_det += jnp.sum(jnp.log(pivots))
        ratios = model.covariance.compute_ratios(position[: model.covariance.dimension])
        effects = self._add_subject_effects(model, ratios, predictor, noise)
        return Effects(
            effects.predictor, (*latents, *effects.latents), log_det + effects.log_det, tuple(coef)
        )

    def compute_scores(self, predictor: Rows) -> Rows:
        """Return the approximate log likelihood's derivative by each row's predictor."""
        return self.working.weights * (self.working.values - predictor)

    def evaluate(
        self, model: GLMM, position: Position, marker_predictor: Rows, noise: Noise
    ) -> Evaluation:
        """Evaluate the exact model, given the markers' part of the predictor."""
        effects = self.apply(model, position, model.offset + marker_predictor, noise)
        deviance = effects.log_det + sum(jnp.sum(x**2) for x in effects.latents)
        log_density = model.compute_log_likelihood(position, effects.predictor) - deviance / 2
        log_density += model.compute_log_prior(position)
        return Evaluation(log_density, marker_predictor, effects.predictor, effects.coef)

    def _add_subject_effects(
        self, model: GLMM, ratios: VarianceRatios, predictor: Rows, noise: Noise
    ) -> Effects:
        layout, design = model.covariance.layout, model.effect_design
        row_scores, grams = self.compute_scores(predictor), self.subject_grams
        products = design * row_scores
        if model.process is not None:
            factor = model.process.factorize(self.process, ratios.process, ratios.parameters)
            projected = factor.project(jnp.vstack([row_scores, self.working.weights * design]))
            projected_scores, projected_design = projected[0], projected[1:]
            products -= projected_design * projected_scores
            grams -= layout.sum_by_subject(projected_design[:, None] * projected_design)
        coef, latents, log_det = _solve_subject_effects(
            model, ratios, grams, layout.sum_by_subject(products), noise
        )
        row_coef = layout.broadcast_to_rows(coef)
        predictor += jnp.sum(row_coef * design, axis=0)
        if model.process is None:
            return Effects(predictor, latents, log_det)
        projected_scores -= jnp.sum(row_coef * projected_design, axis=0)
        values, process_latents = factor.expand(projected_scores + noise.process)
        predictor += layout.mask * values
        return Effects(predictor, (*latents, process_latents), log_det + factor.log_det)


def _solve_subject_effects(
    model: GLMM,
    ratios: VarianceRatios,
    grams: Float[Array, "q q subjects"],
    scores: Float[Array, "q subjects"],
    noise: Noise,
) -> tuple[Float[Array, "q subjects"], tuple[Array, ...], Array]:
    """Return each subject's intercept and slopes, their latents, and the log determinant.

    The effects are sums of independent components, the set's first. Gaussian elimination over those
    is unrolled, so that it is elementwise in the subjects.
    """
    spec, sets = model.covariance.spec, model.covariance.sets
    unit = jnp.eye(1, len(scores), dtype=scores.dtype)[0]
    variances = [ratios.sets] * spec.matched + [ratios.intercept] * spec.random_intercept
    loadings = [jnp.sqrt(variance) * unit for variance in variances]
    loadings += [] if ratios.slope_factor is None else list(ratios.slope_factor)

    def load(loading: Array, values: Array) -> Array:
        return jnp.asarray(sum(weight * x for weight, x in zip(loading, values, strict=True)))

    # Row k has the component's score, then its information with the components up to k.
    rows = [
        [load(loading, scores), *(load(x, load(loading, grams)) for x in loadings[: index + 1])]
        for index, loading in enumerate(loadings)
    ]
    for index in reversed(range(len(rows))):
        row = rows[index]
        for other in range(index):
            multiplier = row[1 + other] / (1 + row[-1])
            rows[other] = [x - multiplier * y for x, y in zip(rows[other], row, strict=False)]

    latents, by_subject, log_det = list[Array](), list[Array](), jnp.zeros((), scores.dtype)
    for index, (score, *couplings, information) in enumerate(rows):
        score -= sum(x * latent for x, latent in zip(couplings, by_subject, strict=True))
        is_set = index < spec.matched
        if is_set:
            assert sets is not None
            score, information = (
                jax.ops.segment_sum(x, sets, x.size) for x in (score, information)
            )
        pivots = 1 + information
        normals = noise.sets if is_set else noise.subjects[index - spec.matched]
        latents.append(score / pivots + normals * jax.lax.rsqrt(pivots))
        by_subject.append(latents[-1][sets] if is_set else latents[-1])
        log_det += jnp.sum(compute_log1p(information))
    coef = sum(x[:, None] * latent for x, latent in zip(loadings, by_subject, strict=True))
    return jnp.zeros_like(scores) + coef, tuple(latents), log_det
