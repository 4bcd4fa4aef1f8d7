"""Reading a compiled kernel, for what Triton's interpreter cannot show."""

import re
import subprocess
import tempfile
from collections import defaultdict

import triton

# A label, or an instruction with its predicate and its first operand.
_PTX_LINE = re.compile(r"^(\$\w+):|^\s*(@!?%p\d+\s+)?([a-z][\w.:]+)[ \t]*([^\s;,]*)", re.MULTILINE)


def of_nvidia(stages, capability):
    ptx = stages["ptx"]
    assert f".target sm_{capability}" in ptx
    lines = _PTX_LINE.findall(ptx[ptx.index(".entry") :])
    names = [name for _, _, name, _ in lines if name]
    return {
        "instructions": sorted(set(names)),
        "barriers": sum(name.startswith(("bar.", "barrier.")) for name in names),
        "unguarded": _unguarded_stores(lines),
        "vector loads": sum(bool(re.match(r"ld\.global\.v[24]", name)) for name in names),
    }


def of_machine_code(cubin):
    """Read a kernel's registers and spills, and the instructions that one thread runs on a tile."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = re.search(
        r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text
    ).groups()
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d\s+)?([A-Z][\w.]*)([^;]*);", text)
    path = _whole_tile(lines)
    return {
        "registers": int(registers),
        "spills": int(stack) + int(local),
        "path": len(path),
        "float64": sum(bool(re.match(r"D[A-Z]{3}|\S*\.F64", name)) for name in path),
    }


def _whole_tile(lines):
    """List the instructions that can run before or after a kernel's first load of 16 bytes.

    They are those of a whole tile, without the subroutines for roots and quotients of rare values.
    """
    places = {int(address, 16): at for at, (address, *_) in enumerate(lines)}
    after, before = defaultdict(list), defaultdict(list)
    for at, (_, predicate, name, operands) in enumerate(lines[:-1]):
        if name.startswith("BRA"):
            after[at].append(places[int(operands.split()[-1], 16)])
        if predicate or not name.startswith(("BRA", "EXIT")) or "P" in operands:
            after[at].append(at + 1)
        for target in after[at]:
            before[target].append(at)
    first = [at for at, line in enumerate(lines) if re.match(r"LDG.*\.128", line[2])][:1]
    found = set()
    for edges in (after, before):
        reached = list(first)
        for at in reached:
            reached += [one for one in edges[at] if one not in reached]
        found.update(reached)
    return [lines[at][2] for at in found]


def _unguarded_stores(lines):
    """List the stores that some path reaches from a load without passing a barrier."""
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    waiting = [at for at, (_, _, name, _) in enumerate(lines) if name.startswith("ld.global")]
    reached = set()
    while waiting:
        if (at := waiting.pop()) in reached or at == len(lines):
            continue
        reached.add(at)
        _, predicate, name, operand = lines[at]
        if name.startswith("bra"):
            waiting.append(labels[operand])
        if predicate or not name.startswith(("bra", "ret", "bar.sync", "barrier.sync")):
            waiting.append(at + 1)
    return [lines[at][2] for at in sorted(reached) if lines[at][2].startswith("st.global")]


def of_amd(stages, architecture):
    code = stages["amdgcn"]
    assert re.search(rf"amdgcn_target .*{architecture}", code)
    return {
        "instructions": sorted(set(re.findall(r"^\s+([a-z]+_\w+)", code, re.MULTILINE))),
        "spills": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1]),
        "flushes": not re.search(r"\.amdhsa_float_denorm_mode_32 3", code),
        # Correct division is made of fused instructions there, so this is read a stage earlier.
        "liberties": sorted(
            set(
                re.findall(r"\b(?:fast|contract|afn|arcp|reassoc|fmuladd|fpmath)\b", stages["llir"])
            )
        ),
    }
