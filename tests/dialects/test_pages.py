"""The generated tables are fresh, and the example shows what the docs say."""

import re

import pytest

import stepwell.torch
from docs import porting_tables
from examples import sparse_logistic
from stepwell.dialects import transformers
from stepwell.plan.settings import SettingReader
from tests.dialects.catalogue import BUILT_IN, DIALECTS, WRAPPERS, make, name_of
from tests.helpers import ROOT


def test_the_porting_tables_are_fresh_and_complete():
    page = porting_tables.PAGE.read_text(encoding="utf-8")
    assert porting_tables.updated(page) == page, "run: python docs/porting_tables.py"
    assert [name for name in map(name_of, DIALECTS) if f"| **{name}** " not in page] == []


def test_the_row_that_is_not_generated_has_adafactors_arguments_and_slots():
    page, row = porting_tables.PAGE.read_text(encoding="utf-8"), "| **transformers.Adafactor** "
    (line,) = (line for line in page.splitlines() if line.startswith(row))
    expected = porting_tables.Row(transformers.Adafactor)
    assert re.findall("`.*`", expected.constructor())[0] in line
    assert [name for name in expected.rule.state if f"`{name}`" not in line] == []


def test_every_wrapper_is_listed():
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert [name for name in map(name_of, WRAPPERS) if f"| `sw.{name}` |" not in page] == []


@pytest.mark.parametrize("constructor", BUILT_IN, ids=name_of)
def test_a_built_in_recipe_is_listed_with_its_slots(constructor):
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    (row,) = re.findall(rf"^\| `sw\.{constructor.__name__}`(.*) \|$", page, re.M)
    torch_class, _, slots, passes = row.split(" | ")
    recipe = make(constructor)
    names = (re.sub(r"(?<=[A-Z])\d$", "0", name) for name in recipe.rule.state)  # By axis.
    assert [name for name in names if f"`{name}`" not in slots] == []
    setting = SettingReader(recipe).read(recipe.hyperparams).for_ndim(2)
    assert int(passes) == len(setting.plan.program.passes)
    named = [n for n in stepwell.torch.__all__ if n.lower() == recipe.name.replace("_", "")]
    assert re.findall(r"`(\w+)`", torch_class) == named


@pytest.mark.slow
def test_a_larger_l1_gives_a_smaller_model_that_still_predicts(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plots" / "sparse.png"
    monkeypatch.setattr("sys.argv", ["sparse_logistic.py", "--plot", str(plot)])
    sparse_logistic.main()
    output = capsys.readouterr().out
    for name in ("AdaGradDA", "FTRL"):
        rows = re.findall(rf"^{name} +\S+ +([\d.]+)% +([\d.]+)", output, re.M)
        shares, losses = ([float(x) for x in column] for column in zip(*rows, strict=True))
        assert shares == sorted(shares, reverse=True)
        assert shares[-1] < 2 < 99 < shares[0]
        assert losses[0] < 0.56 < losses[-1] < 0.62  # Predicting the base rate gives 0.69.
    assert "its 'cpu' back end" in output
    assert plot.read_bytes().startswith(b"\x89PNG")
