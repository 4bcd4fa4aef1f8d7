"""Keeping LLVM's machine code on disk, for the other worker and for later runs.

Most of a kernel's compile time goes on turning optimised IR into machine code. stepwell still
writes, verifies and optimises each module. Only that last stage is looked up, by all that it
depends on: the IR, the arguments of the target machine, and the version of llvmlite.
"""

import hashlib
import os
import tempfile
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

_FOLDER = "TESTS_MACHINE_CODE_FOLDER"


def keep_as_the_parent_does():
    """Use the same folder in a process that a test has started."""
    if _FOLDER in os.environ:
        keep_in(Path(os.environ[_FOLDER]))


def keep_in(folder):
    os.environ[_FOLDER] = str(folder)
    create_machine, create_compiler = llvm.Target.create_target_machine, llvm.create_mcjit_compiler

    def create_described_machine(target, *args, **kwargs):
        machine = create_machine(target, *args, **kwargs)
        machine.description = repr((llvmlite.__version__, target.triple, args, kwargs))
        return machine

    def create_caching_compiler(module, machine, *args, **kwargs):
        key = hashlib.sha256(f"{machine.description}\n{module}".encode()).hexdigest()
        path = folder / f"{key}.o"

        def store(_, code):
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(code)
            Path(file.name).replace(path)  # So that no process reads half a file.

        compiler = create_compiler(module, machine, *args, **kwargs)
        compiler.set_object_cache(store, lambda _: path.read_bytes() if path.exists() else None)
        return compiler

    llvm.Target.create_target_machine = create_described_machine
    llvm.create_mcjit_compiler = create_caching_compiler
