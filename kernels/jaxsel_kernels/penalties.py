"""Penalties on a coefficient's magnitude, each given by its derivative."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def soft_threshold(values: Array, threshold: Array) -> Array:
    """Move values towards zero by the threshold, but not past it: every solver's update."""
    return values - jnp.clip(values, -threshold, threshold)


class AbstractPenalty(eqx.Module):
    """A concave function of the magnitude, plus ``ridge * magnitude² / 2``."""

    name: eqx.AbstractClassVar[str]

    @abc.abstractmethod
    def compute_derivative(self, magnitude: Array, strength: Array) -> Array:
        """Return the derivative of the concave part, which must not rise with the magnitude."""

    def compute_ridge_weight(self, strength: Array) -> Array:
        """Return the weight of the quadratic part."""
        return jnp.zeros_like(strength)


class SCAD(AbstractPenalty):
    """Fan and Li (2001): the lasso up to λ, then declining to no shrinkage from ``a`` λ on."""

    name: ClassVar[str] = "scad"
    a: ArrayLike = 3.7

    def compute_derivative(self, magnitude: Array, strength: Array) -> Array:
        return jnp.clip((self.a * strength - magnitude) * (1 / (self.a - 1)), 0, strength)


class MCP(AbstractPenalty):
    """Zhang (2010): the derivative declines from 0, to no shrinkage from ``gamma`` λ on."""

    name: ClassVar[str] = "mcp"
    gamma: ArrayLike = 3.0

    def compute_derivative(self, magnitude: Array, strength: Array) -> Array:
        return jnp.maximum(strength - magnitude * (1 / self.gamma), 0)


class L1(AbstractPenalty):
    """The lasso."""

    name: ClassVar[str] = "lasso"

    def compute_derivative(self, magnitude: Array, strength: Array) -> Array:
        return jnp.broadcast_to(strength, magnitude.shape)


class L1L2(AbstractPenalty):
    """The elastic net: the fraction ``mix`` of the strength is lasso, and the remainder ridge."""

    name: ClassVar[str] = "elastic_net"
    mix: ArrayLike = 0.5

    def compute_derivative(self, magnitude: Array, strength: Array) -> Array:
        return jnp.broadcast_to(self.mix * strength, magnitude.shape)

    def compute_ridge_weight(self, strength: Array) -> Array:
        return (1 - self.mix) * strength


PENALTIES: dict[str, type[AbstractPenalty]] = {x.name: x for x in (SCAD, MCP, L1, L1L2)}
