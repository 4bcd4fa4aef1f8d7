"""Other frameworks' optimizers as recipes, with their argument names, defaults, state and maths.

Each module imitates one framework. A slot is one named array of the optimizer state.
"""

from stepwell.dialects import (
    arrayfire,
    caffe2,
    chainer,
    keras,
    optax,
    paddle,
    tensorflow,
    transformers,
)

__all__ = [
    "arrayfire",
    "caffe2",
    "chainer",
    "keras",
    "optax",
    "paddle",
    "tensorflow",
    "transformers",
]
