"""Compiles LLVM IR to native code, in memory, with no C compiler or linker."""

import ctypes
import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from stepwell.backends.llvm.ir import Module


class Target(NamedTuple):
    """A CPU to compile for."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        """The size of the vectors that kernels are written with."""
        # With 16-byte registers, LLVM splits each vector in two. That hides latency like unrolling.
        return 64 if self.has("avx512f") else 32

    @property
    def converts_float16(self) -> bool:
        """True if the CPU has float16 conversions. Otherwise LLVM calls a C runtime's helper."""
        return self.has("f16c") or self.is_arm


def _trusted(reported: Target) -> Target:
    """Keep only the features that are known to work, whatever the CPU's model name implies.

    A hypervisor or the operating system may have turned some off. On x86, LLVM's feature list says
    so, and the name is dropped only if there is no list. On ARM, the list has just a few features,
    and one of them, SVE2, implies SVE even on CPUs without it. The kernels need only NEON, which
    every 64-bit ARM CPU has.
    """
    if reported.is_arm:
        return Target(reported.triple, "generic", "+neon,+lse" if reported.has("lse") else "+neon")
    return reported if reported.features else reported._replace(cpu="")


@functools.cache
def host() -> Target:
    """Return the target for the CPU that this process runs on."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list a CPU's features on every system.
        features = ""
    return _trusted(Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features))


def _optimize(module: Module, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Parse, verify and optimize a module. Returns it with the machine that can compile it."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    level = 2 if module.optimized else 0
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, jit=True
    )
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The IR is already vectorised and hoisted, so a few clean-up passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    if module.optimized:
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed, machine


def assembly(module: Module, target: Target) -> str:
    """Return a module's assembly code for any target, for inspection."""
    parsed, machine = _optimize(module, target)
    return str(machine.emit_assembly(parsed))


class Address(int):
    """The address of a compiled function. It keeps the function's code alive."""

    engine: object


def load(module: Module, target: Target) -> dict[str, Address]:
    """Compile a module, and return the address of each function."""
    for name in module.declarations:
        if name.startswith("Py"):
            function = getattr(ctypes.pythonapi, name)
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    parsed, machine = _optimize(module, target)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    addresses = {f.name: Address(engine.get_function_address(f.name)) for f in module.functions}
    for address in addresses.values():
        address.engine = engine
    return addresses
