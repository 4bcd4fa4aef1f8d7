"""The small kernels that take the host's place in a step, whatever the rule."""

import math
from typing import NamedTuple

from stepwell.backends.triton import storage
from stepwell.backends.triton.generator import TritonGenerator
from stepwell.backends.triton.source import Function, Source, constant, from_bits, integer, pointer
from stepwell.backends.triton.table import CHECKED, Check, Decision, Mail
from stepwell.jobs.ranks import Report

FEW_WORDS, MANY_WORDS = 16, 128
_LANES = 128


class Control(NamedTuple):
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
    """Store the arguments.

    As a way to upload, this needs no pinned memory, never waits, and is captured by value.
    """
    words = [f"w{i}" for i in range(count)]
    f = Function("put", ["target", *words])
    target = f.let(pointer("target"))
    for offset, word in enumerate(words):
        f.line(f"tl.store({target} + {offset}, {word})")
    return f.source()


def _own() -> Source:
    """Note each task's job. ``ends`` holds, from a 0 on, where each job's tasks end."""
    f = Function("own", ["ends", "owners"], 4)
    job = f.let("tl.program_id(0).to(tl.int64)")
    first = f.let(f"tl.load({pointer('ends')} + {job})")
    count = f.let(f"tl.load({pointer('ends')} + {job} + 1) - {first}")
    with f.loop(count, _LANES) as start:
        index = f.let(f"{start} + tl.arange(0, {_LANES})")
        f.line(f"tl.store({pointer('owners')} + {first} + {index}, {job}, {index} < {count})")
    return f.source()


def _check() -> Source:
    """Count the values that are out of range, and mail one of them to the host."""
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
    """Add a launch's shares of the gradients' squares to the report, or start it with them."""
    f = Function("total", ["partials", "count", "report", "adding", "weight"], 8)
    place = f.let(f"{pointer('report', 'float64')} + {Report.TOTAL}")
    before = f.let(f"tl.load({place}, adding != 0, 0)")
    found = f.add_up(pointer("partials", "float64"), "count", 4096)
    f.line(f"tl.store({place}, {before} + {found} * {from_bits('weight')})")
    return f.source()


def _collect() -> Source:
    """Add up each job's shares of one reduction, and store that among the sums to be completed."""
    f = Function("collect", ["ends", "partials", "places", "sums"], 4)
    job = f.let("tl.program_id(0).to(tl.int64)")
    first = f.let(f"tl.load({pointer('ends')} + {job})")
    count = f.let(f"tl.load({pointer('ends')} + {job} + 1) - {first}")
    found = f.add_up(f"{pointer('partials', 'float64')} + {first}", count, 512)
    place = f.let(f"tl.load({pointer('places')} + {job})")
    f.line(f"tl.store({pointer('sums', 'float64')} + {place}, {found})")
    return f.source()


def _decide() -> Source:
    """Add a report to the decision, or start it with one.

    ``clip`` and ``eps`` are floats' bits. ``found_inf`` is 0, or the address of a float32 flag.
    ``mailbox`` is 0 in all but the one launch of a step that tells the host.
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
