"""Small Triton kernels that do a step's bookkeeping on the GPU, so that the host need not wait.

They upload tables, check ranges, add up norms, and decide whether to step. None depends on the
rule.
"""

import math
from typing import NamedTuple

from stepwell.backends.triton import storage
from stepwell.backends.triton.generator import TritonGenerator
from stepwell.backends.triton.source import Function, Source, constant, from_bits, integer, pointer
from stepwell.backends.triton.table import CHECKED, Check, Decision, Mail
from stepwell.jobs.ranks import Report

FEW_WORDS, MANY_WORDS = 16, 128  # The words that ``put_few`` and ``put_many`` upload.
_LANES = 128


class Control(NamedTuple):
    """The source of each control kernel. The function that writes each one describes it."""

    put_few: Source
    put_many: Source
    own: Source
    check: Source
    total: Source
    collect: Source
    decide: Source


def write_control() -> Control:
    puts = _put(FEW_WORDS), _put(MANY_WORDS)
    return Control(*puts, _own(), _check(), _total(), _collect(), _decide())


def _put(count: int) -> Source:
    """Write the kernel that uploads ``count`` words, by storing its own arguments at ``target``.

    Unlike a copy, this needs no pinned memory and never waits, and a CUDA graph captures the words
    by value.
    """
    words = [f"w{i}" for i in range(count)]
    f = Function("put", ["target", *words])
    target = f.let(pointer("target"))
    for offset, word in enumerate(words):
        f.line(f"tl.store({target} + {offset}, {word})")
    return f.source()


def _own() -> Source:
    """Write the kernel that fills ``owners`` with the job that each task belongs to.

    ``ends`` holds a 0, and then the number of the task after each job's last one.
    """
    f = Function("own", ["ends", "owners"], 4)
    job = f.let("tl.program_id(0).to(tl.int64)")
    first = f.let(f"tl.load({pointer('ends')} + {job})")
    count = f.let(f"tl.load({pointer('ends')} + {job} + 1) - {first}")
    with f.loop(count, _LANES) as start:
        index = f.let(f"{start} + tl.arange(0, {_LANES})")
        f.line(f"tl.store({pointer('owners')} + {first} + {index}, {job}, {index} < {count})")
    return f.source()


def _check() -> Source:
    """Write the kernel that tests each ``Check`` record's value against its range.

    It puts the number of failures in the report, and one failing value in the host's mailbox.
    """
    f = Function("check", ["checks", "count", "report", "mailbox"])
    faults = f.let(integer(0))
    with f.loop("count", 32) as start:
        index = f.let(f"{start} + tl.arange(0, 32)")
        record = f.let(f"{pointer('checks')} + {index} * {len(Check)}")
        words = [f.let(f"tl.load({record} + {word}, {index} < count, 0)") for word in Check]
        address, value = words[Check.ADDRESS], f.let("tl.full((32,), 0, tl.float64)")
        for number, dtype in enumerate(CHECKED):
            mask = f.let(f"({address} != 0) & ({words[Check.FORMAT]} == {number})")
            if dtype == "int64":
                whole = f.let(f"tl.load({pointer(address)}, {mask}, 0)")
                is_whole, found = mask, f"{whole}.to(tl.float64)"
            else:
                found = storage.load(f, storage.array(address, dtype), dtype, "float64", mask)
            value = f.let(f"tl.where({mask}, {found}, {value})")
        low, high = from_bits(words[Check.LOW]), from_bits(words[Check.HIGH])
        bad = f.let(f"({address} != 0) & ~(({value} >= {low}) & ({value} <= {high}))")
        chosen = f.let(f"{index} == tl.min(tl.where({bad}, {index}, count))")
        raw = f"tl.where({is_whole}, {whole}, {value}.to(tl.int64, bitcast=True))"
        mailbox = f.let(f"{pointer('mailbox')} + {index} * 0")
        for word, content in ((Mail.VALUE, raw), (Mail.CODE, words[Check.CODE])):
            f.line(f"tl.store({mailbox} + {word}, {content}, {bad} & {chosen})")
        f.line(f"{faults} += tl.sum({bad}.to(tl.int64))")
    f.line(f"tl.store({pointer('report')} + {Report.FAULTS}, {faults})")
    return f.source()


def _total() -> Source:
    """Write the kernel that sums the tasks' parts of the squared gradient norm into the report.

    The report is the ``jobs.ranks.Report`` that the ranks add up. The sum is multiplied by
    ``weight``. It replaces the report's total, unless ``adding`` is set.
    """
    f = Function("total", ["partials", "count", "report", "adding", "weight"], 8)
    place = f.let(f"{pointer('report', 'float64')} + {Report.TOTAL}")
    before = f.let(f"tl.load({place}, adding != 0, 0)")
    found = f.add_up(pointer("partials", "float64"), "count", 4096)
    f.line(f"tl.store({place}, {before} + {found} * {from_bits('weight')})")
    return f.source()


def _collect() -> Source:
    """Write the kernel that adds up the tasks' parts of one sum over a tensor, for each job.

    ``places`` holds each job's position in ``sums``, where the sum waits to be combined with those
    of other tensors or ranks.
    """
    f = Function("collect", ["ends", "partials", "places", "sums"], 4)
    job = f.let("tl.program_id(0).to(tl.int64)")
    first = f.let(f"tl.load({pointer('ends')} + {job})")
    count = f.let(f"tl.load({pointer('ends')} + {job} + 1) - {first}")
    found = f.add_up(f"{pointer('partials', 'float64')} + {first}", count, 512)
    place = f.let(f"tl.load({pointer('places')} + {job})")
    f.line(f"tl.store({pointer('sums', 'float64')} + {place}, {found})")
    return f.source()


def _decide() -> Source:
    """Write the kernel that decides whether to step, and computes the clipping factor.

    It adds one report to the ``Decision``, or starts a new decision unless ``adding`` is set.
    ``clip`` and ``eps`` are the bits of float64 values. ``skips`` is nonzero if a step with an inf
    or a NaN is to be skipped. ``found_inf`` is the address of a gradient scaler's float32 flag, or
    0. ``mailbox`` is 0, except in the one launch of each step that reports to the host.
    """
    options = ["clip", "eps", "skips", "found_inf", "mailbox"]
    f = Function("decide", ["report", "decision", "adding", *options])

    def add(element: str, source: int, target: int) -> str:
        place = f.let(f"{pointer('decision', element)} + {target}")
        found = f"tl.load({pointer('report', element)} + {source})"
        total = f.let(f"tl.load({place}, adding != 0, 0) + {found}")
        f.line(f"tl.store({place}, {total})")
        return total

    norm = f.let(f"tl.sqrt({add('float64', Report.TOTAL, Decision.TOTAL)})")
    faults = add("int64", Report.FAULTS, Decision.FAULTS)
    overflowed = f.let(f"tl.load({pointer('found_inf', 'float32')}, found_inf != 0, 0)")
    sound = f.let(f"({faults} == 0) & ({overflowed} == 0)")
    skipped = f.let(f"((skips != 0) & ~({norm} < {constant(math.inf)})).to(tl.int64)")
    f.line(
        f"tl.store({pointer('decision')} + {Decision.GO}, {sound}.to(tl.int64) * (1 - {skipped}))"
    )
    errors = f.let(f"tl.load({pointer('report')} + {Report.ERRORS})")
    f.line(
        f"tl.store({pointer('mailbox')} + {Mail.ELSEWHERE}, 1, ({errors} != 0) & (mailbox != 0))"
    )
    counts = f.let(f"{sound} & (skips != 0) & (mailbox != 0)")
    for word, kept in ((Mail.SKIPS, "1"), (Mail.IN_A_ROW, skipped)):
        place = f.let(f"{pointer('mailbox')} + {word}")
        f.line(f"tl.store({place}, tl.load({place}, {counts}, 0) * {kept} + {skipped}, {counts})")
    generator = TritonGenerator(f)
    ratio = generator.let(f"{from_bits('clip')} / ({norm} + {from_bits('eps')})", "float64")
    capped = generator.apply("minimum", ratio, generator.constant(1, "float64"))
    scale = f.let(f"tl.where({from_bits('clip')} < {constant(math.inf)}, {capped}, {constant(1)})")
    f.line(f"tl.store({pointer('decision', 'float64')} + {Decision.SCALE}, {scale})")
    return f.source()
