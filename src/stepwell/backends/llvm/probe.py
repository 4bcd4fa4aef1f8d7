"""The probe: a native function that checks the address and layout of many arrays in one call.

Before a step reuses the previous step's plan, it must notice any array that has moved or changed
its shape, strides or dtype. Asking through Python costs more than a small tensor's whole update.
The probe asks through C interfaces that are meant for this: DLPack's exchange API, and the buffer
protocol.

``probe(watch, grads, params, states, dense, written)`` takes the address of a :class:`Watch` and
five lists, and runs with the GIL held. It looks up each :class:`ArrayRecord`'s array in the first
three lists, and compares it with the record. It also writes down each gradient's address, appends
the gradients to ``dense``, and appends the arrays that the step will write to ``written``. It
returns the bits of a :class:`Finding`.

As a shortcut, a framework may say where an array object keeps its metadata. If a digest of that
memory is unchanged, the probe skips the C interface for that array.
"""

import ctypes
import functools
import random
from collections.abc import Callable
from enum import IntEnum, auto
from operator import add
from typing import NamedTuple

from stepwell.backends.llvm import cache
from stepwell.backends.llvm.ir import Module, Val, Variable
from stepwell.jobs.words import ABSENT, METADATA_WORDS, MOST_INLINE_AXES, STORAGE_WORDS, Words

AHEAD = 10  # How many records ahead to prefetch. The table must end with this many empty ones.
HINT_WORDS = 8  # The addresses to prefetch for each record.
_STRIDED_BUFFER = 0x18  # PyBUF_STRIDES
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.py_object] * 5)
_EQ = 2  # Py_EQ
_LOW_ADDRESS = 1 << 40  # See Finding.LOW_ADDRESS.


class Watch(Words):
    """The words of the probe's first argument, which describe its table of records."""

    RECORDS = auto()  # Address of the first ArrayRecord.
    RECORDS_END = auto()
    RECORD_BYTES = auto()
    READER = auto()  # What _read_dlpack or _read_buffer takes as its ``reader``.
    ADDRESSES = auto()  # Address of a word per parameter, which receives its gradient's address.
    METADATA = auto()  # Where in an array object its metadata's address is, or 0 if unknown.
    LEARN = auto()  # Nonzero to fill the records in, instead of comparing with them.


class ArrayRecord(Words):
    """The words that record one array. A parameter's gradient comes before its other arrays."""

    ROLE = auto()  # A Role.
    INDEX = auto()  # The parameter's position in the lists.
    NAME = auto()  # For a state array, the address of its key in the parameter's state.
    TYPE = auto()  # The address of the Python type that the array must have.
    HINTS = 4  # Addresses that checking the array is likely to read. They are only prefetched.
    ADDRESS = HINTS + HINT_WORDS
    KIND = ADDRESS + 1  # This word and the next hold the dtype, the rank and the like.
    MORE_KIND = KIND + 1
    DIGEST = MORE_KIND + 1  # The digest of the array's metadata when it was last read, or 0.
    AXES = DIGEST + 1  # A size and a stride for each axis.


class Role(IntEnum):
    """Which of the probe's lists holds a record's array."""

    GRADIENT = 0
    PARAMETER = 1
    STATE = 2


class Finding(IntEnum):
    """The bits of the probe's result. A result of 0 means that nothing has changed."""

    CHANGED = 1  # An array is missing or unreadable, or has another type, dtype or layout.
    LOW_ADDRESS = 2  # A gradient's address is so low that it could be an offset from null.
    MOVED = 4  # A parameter or a state array has a new address, which its record now holds.


class _View(NamedTuple):
    """What a C interface reports about an array. ``shape`` and ``strides`` are addresses."""

    address: Val
    kind: tuple[Val, Val]
    rank: Val
    shape: Val
    strides: Val


def _fail_if(condition: Val) -> None:
    """If the condition holds, clear any Python error and return ``CHANGED`` from the probe."""
    f = condition.function
    with f.when(condition):
        f.call("void", "PyErr_Clear")
        f.finish(Finding.CHANGED)


def _read_dlpack(item: Val, reader: Val, record: Val, use: Callable[[_View], None]) -> None:
    """Read an array through DLPack, and pass the result to ``use``.

    ``reader`` is the address of the exchange API's ``dltensor_from_py_object_no_sync``.
    """
    f = item.function
    tensor = f.buffer(6)  # DLTensor: data, device, ndim and dtype, shape, strides, byte_offset
    _fail_if(f.call("i32", reader, item, tensor).ne(0))
    rank = tensor[2] & 0xFFFFFFFF
    _fail_if(tensor[4].eq(0) & rank.ne(0))
    use(_View(tensor[0] + tensor[5], (tensor[1], tensor[2]), rank, tensor[3], tensor[4]))


def _read_buffer(item: Val, reader: Val, record: Val, use: Callable[[_View], None]) -> None:
    """Read an array through the buffer protocol, and pass the result to ``use``.

    ``reader`` is the Python string ``"dtype"``. The record keeps the address of the array's dtype
    object, to compare with later.
    """
    f = item.function
    dtype = f.call("i64", "PyObject_GetAttr", item, reader)
    _fail_if(dtype.eq(0))
    f.call("void", "Py_DecRef", dtype)
    # Compare by equality, not identity: every unpickled array has a dtype object of its own.
    known = record[ArrayRecord.KIND].eq(0).select(dtype, record[ArrayRecord.KIND])
    _fail_if(f.call("i32", "PyObject_RichCompareBool", dtype, known, f.constant("i32", _EQ)).ne(1))
    view = f.buffer(10)  # Py_buffer: buf, obj, len, itemsize, readonly and ndim, format, shape, ...
    flags = f.constant("i32", _STRIDED_BUFFER)
    _fail_if(f.call("i32", "PyObject_GetBuffer", item, view, flags).ne(0))
    use(_View(view[0], (known, view[4]), view[4] >> 32, view[6], view[7]))
    f.call("void", "PyBuffer_Release", view)


def _digest(item: Val, offset: Val) -> Val:
    """Write the code that hashes an array's metadata, so that a change can be noticed cheaply.

    ``item`` is the address of the array's Python object, and ``offset`` is where that object keeps
    a pointer to its metadata. The result is 0 if ``offset`` is 0 or the array has no storage.
    """
    f, factors = item.function, random.Random(0)
    digest = Variable(f.word(0))
    with f.when(offset.ne(0)):
        metadata = (item + offset).load()
        storage = metadata[METADATA_WORDS.start]
        with f.when(storage.ne(0)):
            words = [
                *map(metadata.__getitem__, METADATA_WORDS),
                *map(storage.__getitem__, STORAGE_WORDS),
            ]
            digest.value = functools.reduce(add, (x * (factors.getrandbits(63) | 1) for x in words))
    return digest.value


def load_probe(protocol: str, optimized: bool) -> Callable[..., int]:
    """Return the probe, the native check for changed arrays, as a callable that keeps the GIL.

    It is compiled on first use. ``protocol`` is how it reads arrays: ``dlpack`` or ``buffer``. With
    ``optimized`` false, it compiles faster and runs slower.
    """
    key = (protocol, optimized)
    return _SIGNATURE(cache.address("probe", key, lambda: write_probe(*key)))


def write_probe(protocol: str, optimized: bool = True) -> Module:
    """Write the probe for arrays that support a protocol: ``dlpack`` or ``buffer``."""
    read = {"dlpack": _read_dlpack, "buffer": _read_buffer}[protocol]
    module = Module(optimized=optimized)
    f = module.function("probe", 6)
    watch, grads, params, states, dense, written = f.args
    size, addresses, learn = watch[Watch.RECORD_BYTES], watch[Watch.ADDRESSES], watch[Watch.LEARN]
    most_axes = ((size >> 3) - ArrayRecord.AXES) >> 1
    differences, finding = Variable(f.word(0)), Variable(f.word(0))

    def compare(address: Val, value: Val) -> None:
        with f.when(learn.ne(0)):
            address.store(value)
        differences.value |= address.load() ^ value

    with f.loop(watch[Watch.RECORDS], watch[Watch.RECORDS_END], size) as record:
        for hint in range(HINT_WORDS):  # Without prefetching, cache misses take most of the time.
            (record + size * AHEAD)[ArrayRecord.HINTS + hint].prefetch()
        role, index = record[ArrayRecord.ROLE], record[ArrayRecord.INDEX]
        is_gradient, is_state = role.eq(Role.GRADIENT), role.eq(Role.STATE)
        source = is_gradient.select(grads, is_state.select(states, params))
        found = Variable(f.call("i64", "PyList_GetItem", source, index))
        with f.when(is_state & found.value.ne(0)):
            found.value = f.call("i64", "PyDict_GetItem", found.value, record[ArrayRecord.NAME])
        item = found.value
        _fail_if(item.eq(0))

        def use(view: _View) -> None:
            with f.when(is_gradient):
                addresses[index] = view.address
                low = view.address.below(_LOW_ADDRESS)
                finding.value |= low.select(Finding.LOW_ADDRESS, 0)
            with f.when(~is_gradient & record[ArrayRecord.ADDRESS].ne(view.address)):
                record[ArrayRecord.ADDRESS] = view.address
                finding.value |= Finding.MOVED
            with f.when(view.rank > MOST_INLINE_AXES):
                record[ArrayRecord.DIGEST] = 0
            compare(record.at(ArrayRecord.KIND), view.kind[0])
            compare(record.at(ArrayRecord.MORE_KIND), view.kind[1])
            with f.loop(0, view.rank.at_most(most_axes)) as axis:
                length, pair = view.shape[axis], record.at(axis * 2 + ArrayRecord.AXES)
                compare(pair, length)
                compare(pair.at(1), (length > 1).select(view.strides[axis], 0))

        absent = is_gradient & item.eq(id(None))
        with f.when(absent):
            addresses[index] = ABSENT
        with f.when(~absent):
            type_ = f.call("i64", "PyObject_Type", item)
            f.call("void", "Py_DecRef", type_)
            _fail_if(type_.ne(record[ArrayRecord.TYPE]))
            digest = _digest(item, is_gradient.select(0, watch[Watch.METADATA]))
            with f.when(digest.eq(0) | digest.ne(record[ArrayRecord.DIGEST])):
                record[ArrayRecord.DIGEST] = digest
                read(item, watch[Watch.READER], record, use)
            with f.when(addresses[index].ne(ABSENT)):
                appended = f.call("i32", "PyList_Append", is_gradient.select(dense, written), item)
                _fail_if(appended.ne(0))
    f.finish(differences.value.ne(0).select(Finding.CHANGED, finding.value))
    return module
