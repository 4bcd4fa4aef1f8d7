"""A replacement for ``GOMP_parallel``, which Intel's and LLVM's OpenMP lack on Windows."""

from stepwell.backends.llvm.ir import Module

_SOURCE = ";unknown;unknown;0;0;;"  # File, function, line and column, for the runtime's messages.
_FROM_C = 2  # KMP_IDENT_KMPC


def write_parallel(thread_number: int, push_threads: int, fork_call: int) -> Module:
    """Write ``parallel(function, argument, threads, flags)``, which acts as ``GOMP_parallel``.

    The arguments are the addresses of the runtime's ``__kmpc_global_thread_num``,
    ``__kmpc_push_num_threads`` and ``__kmpc_fork_call``.
    """
    module = Module()
    member = module.function("member", 4)
    _, _, function, argument = member.args  # The runtime puts two thread numbers first.
    member.call("i64", function, argument)

    f = module.function("parallel", 4)
    function, argument, threads, _ = f.args
    source = f.static("source", f'[{len(_SOURCE) + 1} x i8] c"{_SOURCE}\\00"')
    fields = f"i32 0, i32 {_FROM_C}, i32 0, i32 0, {source}"
    place = f.static("place", f"{{i32, i32, i32, i32, ptr}} {{{fields}}}")  # An ident_t.
    caller = f.call("i32", f.word(thread_number), place)
    f.call("void", f.word(push_threads), place, caller, threads.cast("trunc", "i32"))
    shared = function, argument
    count = f.constant("i32", len(shared))
    f.call("void", f.word(fork_call), place, count, f.address_of(member), variadic=shared)
    return module
