"""Running a stepwell optimizer beside torch's unfused loop."""

import torch

import stepwell.torch

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"]
NAMES += ["Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "ASGD"]
BY_AXES = ["Adafactor", "Muon"]  # Their rules ask about the parameter's axes.
ADDITIONS = ["Lion", "LAMB", "LARS", "AdaBelief", "AdEMAMix", "ScheduleFreeAdamW"]
# A configuration of each class that has state and reads the weights.
CONFIGURED = {
    "SGD": {"momentum": 0.9, "dampening": 0.25},
    "Adam": {"amsgrad": True, "eps": 1e-3},
    "AdamW": {"eps": 1e-3},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 1e-3},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adadelta": {"eps": 1e-3},
    "Adamax": {"eps": 1e-3},
    "NAdam": {"eps": 1e-3, "momentum_decay": 0.5},
    "RAdam": {"eps": 1e-3, "betas": (0.8, 0.9)},
    "ASGD": {"lambd": 0.1, "t0": 0},
    "Adafactor": {"eps": (1e-3, 1e-2), "d": 1.1},
    "Muon": {"momentum": 0.75},  # Its products are exact; see unfuse_lerp.
    "LAMB": {"eps": 1e-3},
    "AdEMAMix": {"betas": (0.8, 0.9, 0.95), "alpha_warmup": 4, "beta3_warmup": 4},
    "ScheduleFreeAdamW": {"warmup_steps": 2, "r": 0.5, "train_mode": True},
    **{name: {} for name in ("Lion", "LARS", "AdaBelief")},
}
CONFIGURED = {
    name: {"lr": 0.05, "weight_decay": 0.1, **extra} for name, extra in CONFIGURED.items()
}
CONFIGURED["Rprop"] = {"lr": 0.05, "step_sizes": (0.02, 0.07)}
STATEFUL = {name: CONFIGURED[name] for name in NAMES}


def ready(optimizer):
    """Return an optimizer, after putting a schedule-free one in train mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected):
    """Within the promised tolerance, through any nesting."""
    wide = isinstance(expected, torch.Tensor) and expected.dtype in (
        torch.float64,
        torch.complex128,
    )
    tolerance = {"rtol": 1e-11, "atol": 1e-12} if wide else {"rtol": 1e-5, "atol": 1e-6}
    if not _plainly_close(actual, expected, **tolerance):
        torch.testing.assert_close(actual, expected, **tolerance)


def assert_equal(actual, expected):
    if not _plainly_close(actual, expected, rtol=0, atol=0):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _plainly_close(actual, expected, *, rtol, atol):
    """Tell, faster than torch.testing, that it would pass two ordinary tensors of floats."""
    return (
        type(actual) is type(expected) is torch.Tensor
        and actual.dtype is expected.dtype
        and actual.dtype in (torch.float32, torch.float64)
        and actual.layout is expected.layout is torch.strided
        and actual.device.type == expected.device.type == "cpu"
        and actual.shape == expected.shape
        and (torch.equal(actual, expected) or torch.allclose(actual, expected, rtol, atol))
    )


def unfuse_lerp(monkeypatch):
    """Have torch's lerp round its product, as it does on a CPU without fused multiply-add.

    Muon rounds its momentum to bfloat16, where a last bit now and then becomes the eighth.
    """

    def lerp(start, end, weight):
        if weight < 0.5:
            return start + weight * (end - start)
        return end - (1 - weight) * (end - start)

    monkeypatch.setattr(torch.Tensor, "lerp", lerp)
    monkeypatch.setattr(torch.Tensor, "lerp_", lambda x, *args: x.copy_(lerp(x, *args)))


class Pair:
    """Our optimizer and torch's, each on its own parameters. On the CPU torch's is the loop."""

    def __init__(self, name, make_params, *, options=None, **kwargs):
        kwargs = kwargs or CONFIGURED[name]
        self.params = [make_params(), make_params()]
        self.ours = getattr(stepwell.torch, name)(self.params[0], **kwargs, **(options or {}))
        loop = {**kwargs, **{flag: False for flag in ("foreach", "fused") if flag in kwargs}}
        self.theirs = getattr(torch.optim, name)(self.params[1], **loop)
        self.steps = 0

    def both(self):
        return zip(self.params, (self.ours, self.theirs), strict=True)

    def step(self, times=1, layout=lambda grad: grad, backend="cpu"):
        for _ in range(times):
            self.steps += 1
            for params, optimizer in self.both():
                for i, param in enumerate(params):
                    grad = random(*param.shape, dtype=param.dtype, seed=1000 * self.steps + i)
                    param.grad = layout(grad)
                optimizer.step()
            assert stepwell.explain(self.ours).backends == {backend}
            self.check()

    def check(self):
        for ours, theirs in zip(*self.params, strict=True):
            assert_close(ours, theirs)
            assert list(self.ours.state.get(ours, ())) == list(self.theirs.state.get(theirs, ()))
            for name, value in self.theirs.state.get(theirs, {}).items():
                assert_close(self.ours.state[ours][name], value)


def take_step(optimizer, loss, in_backward):
    if in_backward:
        optimizer.step_in_backward(loss)
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
