"""Checks and sorts a sparse gradient's row numbers, so that duplicates lie together.

Each entry gets a *key*, with its row number in the high bits and its position in the list in the
low bits. Keys are distinct, so there is only one sorted order. Threads divide a long list by ranges
of keys. Each thread picks out the keys in its range and radix-sorts them into their final place,
without waiting for the others. The ranges come from a sample of the keys, so that they are about
equally full even if the rows are skewed.
"""

from stepwell.backends.cpu.generator import fold_lanes
from stepwell.backends.cpu.table import JobWord
from stepwell.backends.llvm.ir import Function, Module, Val, Variable, vector

_MOST_BITS = 11  # Bits per radix digit. With more, the buckets would not fit in the cache.
_SAMPLES = 128
_LANES = 8


def write_merge() -> Module:
    """Write ``merge(job, part, parts)``, which sorts one range of keys.

    It returns 1 if a row number is out of range, and otherwise 0.
    """
    module = Module()
    f = module.function("merge", 3)
    job, part, parts = f.args
    ids, count, height, shift = (
        job[JobWord.IDS],
        job[JobWord.ENTRIES],
        job[JobWord.HEIGHT],
        job[JobWord.SHIFT],
    )
    boundary = _write_boundary(module)
    low, high = (f.call("i64", boundary, job, part + i, parts) for i in (0, 1))

    # Count the keys below each end of the range, and check the rows on the way.
    whole = count & -_LANES
    ends = [Variable(f.word(0)), Variable(f.word(0))]
    for lanes, span in ((_LANES, (f.word(0), whole)), (1, (whole, count))):
        zeros = f.constant(vector("i64", lanes), 0)
        counts, strays, places = [Variable(zeros), Variable(zeros)], Variable(zeros), zeros
        for lane in range(lanes):
            places = places.with_lane(lane, f.word(lane))
        with f.loop(*span, lanes) as entry:
            rows = ids.at(entry).load(zeros.type)
            strays.value |= (~rows.below(height.splat(lanes))).cast("zext", "i64")
            keys = (rows << shift.splat(lanes)) | (entry.splat(lanes) + places)
            for below, limit in zip(counts, (low, high), strict=True):
                below.value += (keys < limit.splat(lanes)).cast("zext", "i64")
        with f.when(fold_lanes(strays.value).ne(0)):
            f.finish(1)
        for end, below in zip(ends, counts, strict=True):
            end.value += fold_lanes(below.value)
    start, size = ends[0].value, ends[1].value - ends[0].value

    # A short list takes more and smaller digits, or clearing the counters would dominate.
    widest = _bit_length(size).at_least(4).at_most(_MOST_BITS)
    row_bits = _bit_length(height - 1).at_least(1)
    rounds = (row_bits + widest - 1) // widest
    # Each round moves the keys to the other half of the KEYS buffer. They must end in the first.
    first, second = job[JobWord.KEYS].at(start), job[JobWord.KEYS].at(count + start)
    odd = (rounds & 1).ne(0)
    source, target = Variable(odd.select(second, first)), Variable(odd.select(first, second))
    taken = Variable(f.word(0))
    with f.loop(0, count) as entry, f.when(taken.value < size):
        # Store every key, but advance only past those in our range. A branch would mispredict.
        source.value[taken.value] = key = (ids[entry] << shift) | entry
        taken.value += (key - low).below(high - low).cast("zext", "i64")
    with f.when(taken.value.ne(size)):  # Another thread is changing the ids.
        f.finish(1)

    bits = (row_bits + rounds - 1) // rounds
    starts = f.buffer(1 << _MOST_BITS)
    with f.loop(0, rounds) as round_:
        _distribute(source.value, target.value, size, shift + round_ * bits, bits, starts)
        source.value, target.value = target.value, source.value
    return module


def _bit_length(value: Val) -> Val:
    return value.like(64) - value.intrinsic("ctlz", value.function.constant("i1", 0))


def _write_boundary(module: Module) -> Function:
    """Write ``boundary(job, part, parts)``, which returns where a part's range of keys starts."""
    f = module.function("boundary", 3)
    job, part, parts = f.args
    with f.when(part.eq(0)):
        f.finish(0)
    with f.when(part < parts):
        sample, step = f.buffer(_SAMPLES), job[JobWord.ENTRIES] // _SAMPLES
        with f.loop(0, _SAMPLES) as i:
            sample[i] = (job[JobWord.IDS][i * step] << job[JobWord.SHIFT]) | (i * step)
        wanted = part * _SAMPLES // parts
        with f.loop(0, _SAMPLES) as i:
            rank = Variable(f.word(0))
            with f.loop(0, _SAMPLES) as other:
                rank.value += (sample[other] < sample[i]).cast("zext", "i64")
            with f.when(rank.value.eq(wanted)):
                f.finish(sample[i])
    f.finish(2**63 - 1)
    return f


def _distribute(keys: Val, moved: Val, size: Val, low_bit: Val, bits: Val, starts: Val) -> None:
    """Write one stable round of a radix sort, from ``keys`` to ``moved``.

    The digit is ``bits`` bits from ``low_bit`` up. ``starts`` has room for a word per bucket.
    """
    f = keys.function
    buckets = f.word(1) << bits
    with f.loop(0, buckets) as digit:
        starts[digit] = 0
    with f.loop(0, size) as entry:
        starts[(keys[entry] >> low_bit) & (buckets - 1)] += 1
    total = Variable(f.word(0))
    with f.loop(0, buckets) as digit:
        filled = starts[digit]
        starts[digit] = total.value
        total.value += filled
    with f.loop(0, size) as entry:
        key = keys[entry]
        digit = (key >> low_bit) & (buckets - 1)
        place = starts[digit]
        starts[digit] = place + 1
        moved[place] = key
