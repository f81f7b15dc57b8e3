"""Each subject's log density given all the others, with coefficients integrated out.

A subject's responses depend on those coefficients only through a few numbers: the subspace's
effects on that subject, and the dense coefficients. Their joint posterior is normal, so taking
one subject's data out of it, or adding a held-out one's, needs only matrices of that small size.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.linalg import cholesky, factor_gram, solve_lower
from jaxsel_kernels.lmm.model import Coefficients, Model
from jaxsel_kernels.lmm.prediction import VarianceComponents
from jaxsel_kernels.lmm.subspace import SubjectSubspace

# With more effects, or markers that vary by visit, integrating them out costs more than refitting.
MAX_DENSE_COLUMNS = 48


def compute_subject_log_densities(
    model: Model,
    coef: Coefficients,
    components: VarianceComponents,
    variance: Float[Array, " markers"] | None,
    training_mask: Bool[Array, " subjects"],
) -> Float[Array, " subjects"]:
    """Return log p(yᵢ | the other subjects in ``training_mask``, one draw), in the user's unit.

    ``coef`` is on the model's scale. Given the markers' prior ``variance``, coefficients are
    integrated out; otherwise they are fixed at ``coef``.
    """
    layout, subspace, noise = model.covariance.layout, model.subspace, components.noise
    assert subspace is None or isinstance(subspace, SubjectSubspace)
    # The sets' effects are integrated out below, with the coefficients.
    ratios = components.to_ratios(model.covariance)
    whitening = model.covariance.factorize(ratios._replace(sets=0.0))

    n_free, conditioned_coef = 0, coef
    if variance is not None:
        n_free = _count_free_columns(model)
        conditioned_coef = coef.at[:n_free].set(0).at[model.n_dense :].set(0)
    basis, factor = _factorize_subject_effects(model, variance, components.sets / noise)
    residual = model.response - model.compute_predictor(conditioned_coef)
    columns = jnp.concatenate([basis, model.columns[:n_free], residual[None]])
    whitened = whitening.whiten(columns, across_sets=False)
    grams = jnp.moveaxis(
        jax.lax.map(lambda row: layout.sum_by_subject(row * whitened), whitened), -1, 0
    )

    squares, log_dets = grams[:, -1, -1], 0 * noise
    if len(columns) > 1:
        precision = jnp.zeros(0)
        if variance is not None:
            effect_position = components.to_effect_position()
            precision = model.compute_prior_precision(variance, effect_position)[:n_free]
        squares, log_dets = _integrate_effects(grams, factor, precision, training_mask)
    visit_counts = layout.sum_by_subject(layout.mask.astype(coef.dtype))
    log_dets += whitening.compute_subject_log_dets() + visit_counts * jnp.log(2 * jnp.pi * noise)
    return -(log_dets + squares * model.scaling.response_scale**2 / noise) / 2


def _count_free_columns(model: Model) -> int:
    """Return how many of the first dense coefficients are integrated out."""
    count = model.n_fixed
    for size in model.term_sizes:
        if count + size - model.n_fixed > MAX_DENSE_COLUMNS:
            return count
        count += size
    return model.n_dense if model.n_dense - count <= MAX_DENSE_COLUMNS else count


def _factorize_subject_effects(
    model: Model, variance: Array | None, set_ratio: Array
) -> tuple[Float[Array, "rank rows"], Float[Array, "subjects rank normals"]]:
    """Write the effects that are to be integrated out as ``basis @ factor @ standard normals``."""
    covariance, subspace = model.covariance, model.subspace
    n_subjects = covariance.layout.n_subjects
    basis = covariance.ones[None][: covariance.sets is not None]
    factor = jnp.zeros((len(basis) * n_subjects, 0))
    if variance is not None and isinstance(subspace, SubjectSubspace):
        basis = subspace.basis
        factor = subspace.loadings.T * jnp.sqrt(variance[-len(subspace.loadings) :])
    if covariance.sets is not None:
        members = jnp.sqrt(set_ratio) * jax.nn.one_hot(covariance.sets, n_subjects)
        factor = jnp.hstack([factor, jnp.pad(members, [(0, len(factor) - n_subjects), (0, 0)])])
    if factor.shape[1] > len(factor):
        factor = _factorize_covariance(factor @ factor.T)
    return basis, factor.reshape(len(basis), n_subjects, factor.shape[1]).swapaxes(0, 1)


def _integrate_effects(
    grams: Float[Array, "subjects k+1 k+1"],
    factor: Float[Array, "subjects rank normals"],
    precision: Float[Array, " dense"],
    training_mask: Bool[Array, " subjects"],
) -> tuple[Array, Array]:
    """Return each subject's sum of squares, and what integrating adds to the log determinant."""
    maps = jax.vmap(
        lambda subject_factor: jax.scipy.linalg.block_diag(subject_factor, jnp.eye(precision.size))
    )(factor)
    gram, score = grams[:, :-1, :-1], grams[:, -1, :-1]
    training_maps = (maps * training_mask[:, None, None]).reshape(-1, maps.shape[-1])
    prior = jnp.diag(jnp.concatenate([jnp.ones(factor.shape[-1]), precision]))
    root = cholesky(training_maps.T @ (gram @ maps).reshape(training_maps.shape) + prior)
    whitened = solve_lower(root, maps.reshape(training_maps.shape).T).T.reshape(maps.shape)
    means = whitened @ solve_lower(root, training_maps.T @ score.ravel())

    def evaluate_subject(
        gram: Array, score: Array, mean: Array, whitened: Array, is_training: Array
    ) -> tuple:
        covariance_factor = _factorize_covariance(whitened @ whitened.T)
        sign, centred_score = jnp.where(is_training, -1, 1), score - gram @ mean
        update_factor = cholesky(
            jnp.eye(mean.size) + sign * covariance_factor.T @ gram @ covariance_factor
        )
        innovation = solve_lower(update_factor, covariance_factor.T @ centred_score)
        explained = mean @ (score + centred_score) + sign * innovation @ innovation
        return explained, 2 * sign * jnp.sum(jnp.log(jnp.diag(update_factor)))

    explained, log_dets = jax.vmap(evaluate_subject)(gram, score, means, whitened, training_mask)
    return grams[:, -1, -1] - explained, log_dets


def _factorize_covariance(covariance: Array) -> Array:
    """Return a factor of a covariance, even one with variances of zero."""
    return factor_gram(covariance) * (jnp.diag(covariance) > 0)
