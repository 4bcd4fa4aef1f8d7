"""Rounds a float32 average of 16-bit weights to the weights' dtype, for ``averaged()``.

In a fine-tune, the average is often nearer to the initial weights than to any other 16-bit value.
Rounding it to nearest would then undo most of the training, so it is rounded stochastically.
"""

from stepwell.backends.library.codec import Codec
from stepwell.formats import stochastic
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.noise import SALT, tensor_key
from stepwell.graph.nodes import PARAM
from stepwell.jobs import namespace
from stepwell.jobs.arrays import computing
from stepwell.jobs.chunks import chunks
from stepwell.lifecycle.params import Param, Params
from stepwell.lifecycle.writes import Write
from stepwell.types import Array

_POSITION = -1  # No parameter has it, so the noise repeats no step's.


def rounded_average(params: Params, member: Param, write: Write) -> Array:
    """Return the values of ``write``, which are rows of the parameter's average, as weights.

    As in a step, the noise depends only on the seed, the salt, the step count and each element's
    index. So every replica, shard and resumed run gets the same weights, each time that it asks.
    """
    framework, part, state = params.framework, params.local(member.array), member.state or {}
    buffer, average = framework.describe(part), write.values
    if (
        ITEM_BYTES[buffer.dtype] != 2
        or member.setting.rounding == "nearest"
        or framework.describe(average).dtype == buffer.dtype
    ):
        return average
    key = tensor_key(member.setting.values["seed"], _POSITION) + int(state.get(SALT, 0))
    key, step = (key + 2**31) % 2**32 - 2**31, params.local(state.get("step", 0))
    placement = params.placement(member.array, buffer.shape)
    with computing(framework, part, buffer):
        result = framework.zeros(part if write.rows is ... else part[write.rows])
        exact, rounded, codec = framework.real(average), framework.real(result), Codec(part)
        for chunk in chunks(exact):
            values, rows = codec.to_float(exact[chunk]), []
            if write.rows is not ...:
                rows = [write.rows[chunk]]
            elif chunk is not ...:
                rows = [namespace.arange(len(values), part) + chunk.start]
            index = codec.indices(rows, buffer.shape, placement)
            random = codec.noise(index, key, step, PARAM).each
            values = stochastic.rounded(codec, values, buffer.dtype, random)
            rounded[chunk] = codec.cast(values, buffer.dtype)
    return result
