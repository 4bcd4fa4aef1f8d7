"""The interpreter checks back ends, not maths, so each recipe needs a judge from outside."""

import pkgutil

import pytest

from stepwell import dialects
from tests.dialects import catalogue
from tests.dialects.conformance.replay import REPRODUCED
from tests.dialects.conformance.test_recordings import BUILT_IN, FOR_BUILT_IN
from tests.dialects.live_cases import ADDITIONS, KERAS, OPTAX, SCHEDULE_FREE, TORCH
from tests.rules.recipes.cases import PRODIGY, SOAP, TIMM
from tests.torch.common import BY_AXES

# These are the very lists that parametrize the comparisons.
CHECKED = {
    *(f"{case['system']}.{case['optimizer']}" for case in REPRODUCED),
    *(BUILT_IN[case["optimizer"]].__name__ for case in FOR_BUILT_IN),
    *(f"keras.{name}" for name, _ in KERAS),
    *(f"optax.{name}" for name, _ in OPTAX),
    *(name for name, _, _ in TORCH),
    *(name for name, _ in ADDITIONS + SCHEDULE_FREE),
    *(name.lower() for name in BY_AXES),
    *(name for name, _ in TIMM),
    *("prodigy" for _ in PRODIGY),
    *("soap" for _ in SOAP),
    "rowwise_adam",  # Row by row, as torch's AdamW.
    *("came", "transformers.Adafactor"),  # In tests/torch/moving/test_rules.py.
    "matched_muon",  # As MuonAdamW, and as NorMuon.
}
PUBLIC = list(map(catalogue.name_of, catalogue.BUILT_IN + catalogue.DIALECTS))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_recipe_has_an_outside_oracle(name):
    assert name in CHECKED


def test_the_search_for_public_recipes_misses_none():
    assert set(PUBLIC) >= CHECKED
    modules = {module.name for module in pkgutil.iter_modules(dialects.__path__)}
    assert modules - {"table"} == set(dialects.__all__)
    assert len(catalogue.DIALECTS) == sum(
        len(getattr(dialects, m).__all__) for m in dialects.__all__
    )
