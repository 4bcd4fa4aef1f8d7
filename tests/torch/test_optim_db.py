"""Every configuration and error that torch lists for itself."""

import functools
import inspect
import itertools
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import (
    OptimizerErrorEnum,
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)

import stepwell.torch
from tests.torch.common import BY_AXES, NAMES, Pair, random, unfuse_lerp

CLASSES = [*NAMES, *BY_AXES, "SparseAdam"]
INFOS = [info for info in optim_db if info.name != "LBFGS"]
SHAPES = [(), (1,), (0, 2), (15,), (16,), (17,), (2, 3, 4), (129, 257)]
SHAPES_OF = {
    "Adafactor": [*SHAPES[:2], *SHAPES[3:], (1, 5), (5, 1)],  # torch's divides by an empty size.
    "Muon": [(0, 2), (1, 1), (1, 17), (17, 1), (16, 16), (15, 33), (33, 15), (129, 257)],
}


def configurations():
    for info in INFOS:
        inputs = _get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
        dtypes = [torch.float32, torch.float64, *[torch.complex64] * info.supports_complex]
        for given, dtype in itertools.product(inputs, dtypes):
            yield pytest.param(
                info.name, given.kwargs, dtype, id=f"{info.name}-{given.desc}-{dtype}"
            )


def test_every_class_is_listed():
    assert sorted(info.name for info in INFOS) == sorted(CLASSES)


@pytest.fixture
def dtype(request, kwargs):
    if kwargs.get("differentiable"):  # torch then takes Adam's corrections in the default dtype.
        torch.set_default_dtype(request.param.to_real())
    yield request.param
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:stepwell.*differentiable")
@pytest.mark.parametrize(("name", "kwargs", "dtype"), list(configurations()), indirect=["dtype"])
@pytest.mark.slow
def test_matches_the_loop(name, kwargs, dtype, monkeypatch):
    if (name, dtype) == ("Muon", torch.float32):
        unfuse_lerp(monkeypatch)
    shapes = SHAPES_OF.get(name, SHAPES)

    # Where a decayed gradient all but cancels, a tiny eps magnifies torch's own rounding without
    # bound. Small weights and gradients away from zero keep the comparison well conditioned.
    def make():
        return [random(*shape, dtype=dtype, seed=i) / 8 for i, shape in enumerate(shapes)]

    def gradient(grad):
        real = torch.view_as_real(grad) if grad.is_complex() else grad
        real += real.sign() / 2
        return grad.to_sparse() if name == "SparseAdam" else grad

    # torch works out a step size in the dtype of a tensor lr.
    kwargs = {k: v.to(dtype.to_real()) if torch.is_tensor(v) else v for k, v in kwargs.items()}
    pair = Pair(name, make, **(kwargs or {"lr": getattr(torch.optim, name)(make()).defaults["lr"]}))
    backend = "interpret" if kwargs.get("differentiable") else "cpu"
    pair.step(6, gradient, backend)
    saved = [optimizer.state_dict()["param_groups"][0] for _, optimizer in pair.both()]
    assert list(saved[0]) == list(saved[1])


def errors():
    for info in INFOS:
        for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            yield pytest.param(
                info.name, error, id=f"{info.name}-{error.optimizer_error_input.desc}"
            )


@pytest.mark.parametrize(("name", "error"), list(errors()))
def test_raises_torchs_errors(name, error):
    given = error.optimizer_error_input
    params = [torch.nn.Parameter(torch.ones(1, 1))] if given.params is None else given.params
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        action = functools.partial(getattr(stepwell.torch, name), params, **given.kwargs)
        if error.error_on is OptimizerErrorEnum.STEP_ERROR:
            action = action().step
        with pytest.raises(error.error_type, match=error.error_regex):
            action()


@pytest.mark.parametrize("name", CLASSES)
def test_has_torchs_signature_and_bases(name):
    ours, theirs = getattr(stepwell.torch, name), getattr(torch.optim, name)

    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert arguments(ours)[:-1] == arguments(theirs)
    assert issubclass(ours, theirs)
    for other in NAMES:
        expected = issubclass(theirs, getattr(torch.optim, other))
        assert issubclass(ours, getattr(stepwell.torch, other)) == expected
    assert stepwell.torch.Optimizer is torch.optim.Optimizer
