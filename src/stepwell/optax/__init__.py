"""The JAX front end: runs any stepwell recipe as an optax gradient transformation."""

from stepwell.optax.transformation import RecipeState, transform

__all__ = ["RecipeState", "transform"]
