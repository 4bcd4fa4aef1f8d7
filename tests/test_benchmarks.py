"""The benchmarks' reports and their floor. No figure here is a real timing."""

import os
import re
import shutil
import sys
from importlib import metadata
from xml.etree import ElementTree

import pytest
import torch

import stepwell as sw
import stepwell.torch
from benchmarks import __main__ as command
from benchmarks import chart, counts, floor, harness, page, peers, table
from benchmarks.cases import cases
from benchmarks.harness import Case, Method, MissingPeer, in_fresh_process
from tests.dialects.catalogue import BUILT_IN, make
from tests.helpers import ROOT


def chart_text(path):
    return [node.text for node in ElementTree.parse(path.with_suffix(".svg")).findall(".//{*}text")]


def without_regions(path):
    return re.sub(r"make bench -->.*?<!-- end", "", path.read_text(encoding="utf-8"), flags=re.S)


def absent(method):
    with harness.starting_peer():
        import a_peer_that_is_not_installed  # noqa: F401


def broken(method):
    raise ValueError("a | b\nand `c`")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """The command on a copy of the page, with cases whose times are made up."""
    known = [
        Case("wins", "torch", 2.0, lambda method: (0.001, 0.0035)),
        Case("absent", "Other", 1.1, absent),
        Case("loses", "torch", 1.0, lambda method: (2.0, 1.0)),
        Case("ties", table.FLOOR, None, lambda method: (5e-5, 5e-5)),
    ]
    monkeypatch.setattr(page, "PATH", shutil.copy(page.PATH, tmp_path / "performance.md"))
    monkeypatch.setattr(command, "cases", lambda: known)
    monkeypatch.setattr(harness, "in_fresh_process", lambda function, *args: function(*args))
    return known


def test_a_whole_run_writes_every_row_and_names_the_missing_peer(bench, capsys):
    prose = without_regions(page.PATH)
    assert command.main([]) == 0
    reason = "not run: `ModuleNotFoundError: No module named 'a_peer_that_is_not_installed'`"
    machine, rows = page.read(page.PATH)
    assert rows == [
        table.Row("wins", "torch", "1 ms", "3.5 ms", "3.50"),
        table.Row("absent", "Other", "", "", reason),
        table.Row("loses", "torch", "2 s", "1 s", "0.50"),
        table.Row("ties", "the floor", "50 µs", "50 µs", "1.00"),
    ]
    assert f"torch {metadata.version('torch')}" in " ".join(machine.split())
    assert without_regions(page.PATH) == prose
    printed = capsys.readouterr().out
    assert f"absent vs Other: {reason}" in printed
    assert "| 3.50 | 2 |" in printed
    assert "| 0.50 | 1, missed |" in printed
    drawn = {text.rstrip("\N{MULTIPLICATION SIGN}") for text in chart_text(page.PATH) if text}
    assert drawn >= {"wins vs torch", "3.50", "not run", "loses vs torch", "0.50", "ties", "1.00"}


@pytest.mark.parametrize("arguments", [["wins"], ["--dry-run"]])
def test_a_partial_or_dry_run_only_prints(bench, arguments, capsys):
    before = page.PATH.read_bytes()
    assert command.main(arguments) == 0
    assert "| wins | torch |" in capsys.readouterr().out
    assert page.PATH.read_bytes() == before
    assert not page.PATH.with_suffix(".svg").exists()


def test_an_update_changes_only_its_rows(bench):
    command.main([])
    before = page.read(page.PATH)[1]
    bench[:] = [case._replace(measure=lambda method: (1.0, 7.0)) for case in bench]
    command.main(["loses", "--update"])
    before[2] = table.Row("loses", "torch", "1 s", "7 s", "7.00")
    assert page.read(page.PATH)[1] == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["wins", "--update"], "cannot mix machines"), (["wins", "wnis"], "no row has 'wnis'")],
)
@pytest.mark.slow
def test_a_bad_request_is_refused_before_anything_runs(bench, arguments, message, capsys):
    page.write(page.PATH, "Measured elsewhere.", page.read(page.PATH)[1])
    with pytest.raises(SystemExit):
        command.main(arguments)
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_an_error_of_ours_fails_the_run_but_not_the_other_rows(bench):
    bench.insert(0, Case("broken", "torch", None, broken))
    assert command.main([]) == 1
    first, *rest = page.read(page.PATH)[1]
    assert first.outcome == "failed: `ValueError: a / b and 'c'`"
    assert len(rest) == 4


@pytest.mark.slow
def test_a_case_whose_process_dies_is_a_row():
    class Dying(Method):
        def __reduce__(self):
            return os._exit, (1,)

    row = harness.run(Case("dies", "torch", None, repr), Dying())
    assert row.failed
    assert "BrokenProcessPool" in row.outcome


@pytest.mark.parametrize(
    ("module", "start"),
    [
        ("deepspeed", lambda: peers.deepspeed_adamw([])),
        ("jax", lambda: peers.optax_adamw([])),
        ("fbgemm_gpu", lambda: peers.fbgemm_rowwise_adagrad(None, [], 0)),
    ],
)
def test_each_peer_may_be_missing(module, start, monkeypatch):
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(MissingPeer, match=module):
        start()


def test_the_floor_may_lack_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(MissingPeer, match="false cannot build the floor"):
        floor.measure(sw.sgd(), Method(dry_run=True))


def test_every_one_pass_recipe_has_a_floor_row():
    def passes(constructor):
        optimizer = sw.Optimizer([torch.ones(2, 2).numpy()], make(constructor))
        return str(sw.explain(optimizer, details=True))

    expected = {f"{c.__name__} gpt2" for c in BUILT_IN if ": 1 pass over" in passes(c)}
    assert "adamw gpt2" in expected
    assert {case.work for case in cases() if case.peer == table.FLOOR} == expected


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs gcc")
@pytest.mark.parametrize("mask", [0, 0xFFFFFFFF])
def test_the_floor_moves_what_the_rule_moves(mask):
    params = [torch.randn(size) for size in (3, 150_001)]  # A tail alone, and several tasks.
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = stepwell.torch.RecipeOptimizer(params, sw.adam())
    optimizer.step()
    arrays, reads, writes = floor.traffic(optimizer)
    assert (reads, writes) == ({0, 1, 2, 3}, {0, 2, 3})
    before = [torch.stack(group).view(torch.int32) for group in arrays]
    floor.stream(arrays, reads, writes, mask)()
    for old, group in zip(before, arrays, strict=True):
        old[[0, 2, 3]] += old.sum(0, dtype=torch.int32) * bool(mask)
        assert torch.equal(torch.stack(group).view(torch.int32), old)


def test_the_page_and_its_chart_show_the_same_known_rows():
    rows, drawn = page.read(page.PATH)[1], chart_text(page.PATH)
    titles = [case[:2] for case in cases()]
    assert len(set(titles)) == len(titles)
    assert {row[:2] for row in rows} <= set(titles)
    ratios = [text[:-1] for text in drawn if text and text.endswith("\N{MULTIPLICATION SIGN}")]
    assert sorted(ratios) == sorted(row.outcome for row in rows if row.ratio is not None)


def test_the_development_pins_can_serve_as_constraints():
    pins = (ROOT / "requirements-dev.txt").read_text(encoding="utf-8")
    assert not re.findall(r"^[\w.-]+\[.*", pins, re.M), "pip refuses extras in constraints"
    wanted = (ROOT / "benchmarks" / "requirements.txt").read_text(encoding="utf-8")
    assert [n for n in re.findall(r"^[\w-]+$", wanted, re.M) if f"\n{n}==" not in pins] == []


@pytest.mark.slow
def test_the_counts_of_one_rank():
    shapes = [(16, 64)] * 8
    sharded = in_fresh_process(counts.muon_step, shapes, 4, 0, "FSDP2", "bfloat16")
    assert sharded["flops"] == counts.plain_flops(shapes) / 4
    # Three quarters of its shards go to their owners, and as much comes back from its own two.
    assert 0 < sharded["sent"] - 2 * (6 * 4 * 64 * 2) < 100


def test_each_row_of_the_readmes_chart_is_measured():
    assert chart.HEADLINES.keys() <= {case[:2] for case in cases()}
