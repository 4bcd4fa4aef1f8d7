"""Making Triton's interpreter faster, without changing a value that it computes.

It spends most of its time on building the same few types and shapes again for each operation, so
these patches remember them. They reach into Triton, and so apply only to the version that they
were written for. Any other version runs as it is.
"""

import dataclasses
import inspect
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.runtime import interpreter

VERSION = "3.9."


def install():
    if triton.__version__.startswith(VERSION):
        _remember_block_types()
        _remember_tensor_shapes()
        _remember_numpy_types()
        _remember_builtins()
        _remember_broadcasts()
        # Outside debug mode, the interpreter computes these overflow checks and then ignores them.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _sizes(shape):
    sizes = shape.values if isinstance(shape, tl.tuple) else shape
    return tuple([size if type(size) is int else size.value for size in sizes])


def _remember_block_types():
    construct, known = tl.block_type.__init__, {}

    def init(self, element_ty, shape):
        key = element_ty.name, _sizes(shape)
        if key not in known:
            construct(self, element_ty, shape)
            known[key] = {**vars(self), "sizes": key[1]}
        vars(self).update(known[key])

    tl.block_type.__init__ = init


def _remember_tensor_shapes():
    construct, known = tl.tensor.__init__, {}

    def init(self, handle, type):
        key = type.sizes if type.is_block() else ()
        if key not in known:
            construct(self, handle, type)
            known[key] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = known[key]

    tl.tensor.__init__ = init


def _remember_numpy_types():
    convert, known = interpreter._get_np_dtype, {}

    def get_np_dtype(dtype):
        if dtype.name not in known:
            known[dtype.name] = convert(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = get_np_dtype


def _remember_builtins():
    """Each launch, and each call of a function such as ``tl.sum``, searches for the builtins."""
    owners = tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base
    names = {one: [name for name, _ in inspect.getmembers(one, callable)] for one in owners}
    builtins = {
        one: [name for name in names[one] if tl.core.is_builtin(getattr(one, name))]
        for one in owners
    }

    def patch_builtin(owner, builder, scope):
        for name in builtins[owner]:
            if tl.core.is_builtin(member := getattr(owner, name)):  # Or it is patched already.
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtin


def _remember_broadcasts():
    """Let Triton check each pair of types once, and afterwards only broadcast the values."""
    semantic, builder = interpreter.interpreter_semantic, interpreter.interpreter_builder
    broadcast, known = semantic.broadcast_impl_value, {}

    def widened(value, like):
        if value.shape is like.shape:
            return value
        if value.type.is_block():
            return tl.tensor(builder.create_broadcast(value.handle, like.type.sizes), like.type)
        plain_type = SimpleNamespace(shape=like.type.sizes)  # NumPy is slow to read Triton's tuple.
        return tl.tensor(builder.create_splat(plain_type, value.handle), like.type)

    def broadcast_as_before(lhs, rhs):
        if lhs.shape is rhs.shape:  # `_remember_tensor_shapes` makes equal shapes one object.
            return lhs, rhs
        key = lhs.type.name, rhs.type.name
        if key not in known:
            known[key] = broadcast(lhs, rhs)
        return widened(lhs, known[key][0]), widened(rhs, known[key][1])

    semantic.broadcast_impl_value = broadcast_as_before
