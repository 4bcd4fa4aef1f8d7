"""Checking the address and layout of many arrays in one native call.

A step must notice any array that has moved or changed its shape, strides or type. Asking through
Python costs more than a small tensor's whole update. The probe asks through C interfaces that are
meant for this: DLPack's exchange API, and the buffer protocol.

``probe(watch, grads, params, states, dense, written)`` takes a :class:`Watch` and five lists, with
the GIL held. It finds each :class:`ArrayRecord`'s array in the first three, notes each gradient's
address, and appends to the last two the gradients found and the arrays that their step will
write. It returns the bits of a :class:`Finding`.

A framework may also say where an array's metadata lies. An array whose words there are as they were
need not be asked again.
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

AHEAD = 10  # Records between a prefetch and its use. As many empty ones follow the last.
HINT_WORDS = 8
_STRIDED_BUFFER = 0x18  # PyBUF_STRIDES
_EQ = 2  # Py_EQ
_LOW_ADDRESS = 1 << 40


class Watch(Words):
    RECORDS = auto()
    RECORDS_END = auto()
    RECORD_BYTES = auto()
    READER = auto()
    ADDRESSES = auto()  # Address of a word per parameter, for its gradient's address.
    METADATA = auto()  # The offset in an array of its metadata's address, or 0 if that is unknown.
    LEARN = auto()  # Whether to fill the records in, and not to compare with them.


class ArrayRecord(Words):
    """One array. A parameter's gradient comes before its other arrays."""

    ROLE = auto()
    INDEX = auto()  # Of the parameter.
    NAME = auto()  # The key in the parameter's state.
    TYPE = auto()  # That the object must have, unless it is a gradient and None.
    HINTS = 4  # Addresses that reading it is likely to touch. Only ever prefetched.
    ADDRESS = HINTS + HINT_WORDS
    KIND = ADDRESS + 1  # Two words for the dtype, the rank and such.
    MORE_KIND = KIND + 1
    DIGEST = MORE_KIND + 1  # Of its metadata when it was last asked, or 0.
    AXES = DIGEST + 1  # A size and a stride for each.


class Role(IntEnum):
    GRADIENT = 0
    PARAMETER = 1
    STATE = 2


class Finding(IntEnum):
    """Bits."""

    CHANGED = 1
    LOW_ADDRESS = 2  # A gradient's address could be an offset from null.
    MOVED = 4  # Another array has a new address, which its record now holds.


class _View(NamedTuple):
    address: Val
    kind: tuple[Val, Val]
    rank: Val
    shape: Val
    strides: Val


def _fail_if(condition: Val) -> None:
    f = condition.function
    with f.when(condition):
        f.call("void", "PyErr_Clear")
        f.finish(Finding.CHANGED)


def _read_dlpack(item: Val, reader: Val, record: Val, use: Callable[[_View], None]) -> None:
    """``reader`` is the exchange API's ``dltensor_from_py_object_no_sync``."""
    f = item.function
    tensor = f.buffer(6)  # DLTensor: data, device, ndim and dtype, shape, strides, byte_offset
    _fail_if(f.call("i32", reader, item, tensor).ne(0))
    rank = tensor[2] & 0xFFFFFFFF
    _fail_if(tensor[4].eq(0) & rank.ne(0))
    use(_View(tensor[0] + tensor[5], (tensor[1], tensor[2]), rank, tensor[3], tensor[4]))


def _read_buffer(item: Val, reader: Val, record: Val, use: Callable[[_View], None]) -> None:
    """``reader`` is the string ``dtype``. The record keeps that attribute's address."""
    f = item.function
    dtype = f.call("i64", "PyObject_GetAttr", item, reader)
    _fail_if(dtype.eq(0))
    f.call("void", "Py_DecRef", dtype)
    # An equal one will do: every unpickled array has a dtype object of its own.
    known = record[ArrayRecord.KIND].eq(0).select(dtype, record[ArrayRecord.KIND])
    _fail_if(f.call("i32", "PyObject_RichCompareBool", dtype, known, f.constant("i32", _EQ)).ne(1))
    view = f.buffer(10)  # Py_buffer: buf, obj, len, itemsize, readonly and ndim, format, shape, ...
    flags = f.constant("i32", _STRIDED_BUFFER)
    _fail_if(f.call("i32", "PyObject_GetBuffer", item, view, flags).ne(0))
    use(_View(view[0], (known, view[4]), view[4] >> 32, view[6], view[7]))
    f.call("void", "PyBuffer_Release", view)


def _digest(item: Val, offset: Val) -> Val:
    """Condense the words that describe an array and its storage. 0 if they cannot be found."""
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
    """Return the probe, which runs with the GIL."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.py_object] * 5)
    key = (protocol, optimized)
    return signature(cache.address("probe", key, lambda: write_probe(*key)))


def write_probe(protocol: str, optimized: bool = True) -> Module:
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
        for hint in range(HINT_WORDS):  # Most of the time would go on cache misses.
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
