"""The arguments under which the newer rules meet their oracles."""

import math

SHAPES = [(5, 7), (3, 2, 4), (), (130,), (6,)]
# A first gradient gives these Gram matrices with distinct eigenvalues, and so one set of bases.
FULL_RANK = [(6, 6), (4, 5), (6, 6), (3, 4, 2), (7,), ()]

TIMM = [
    ("adan", {"lr": 0.05}),
    ("adan", {"lr": 0.05, "weight_decay": 0.2, "eps": 0.1, "betas": (0.9, 0.8, 0.7)}),
    ("adan", {"lr": 0.05, "weight_decay": 0.2, "no_prox": True}),
    ("adopt", {"lr": 0.05}),
    ("adopt", {"lr": 0.05, "weight_decay": 0.2, "eps": 0.9, "clip_exp": None, "maximize": True}),
    ("adopt", {"lr": 0.05, "weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("mars", {"lr": 0.05, "weight_decay": 0.2, "lr_1d_factor": 0.5, "betas_1d": (0.7, 0.8)}),
    ("mars", {"lr": 0.05, "optimize_1d": True, "gamma": 0.3, "eps": 0.1}),
    ("mars", {"lr": 0.05, "mars_type": "lion", "weight_decay": 0.2}),
]
PRODIGY = [
    {},
    {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True, "d_coef": 2.0},
    {"weight_decay": 0.1, "decouple": False, "beta3": 0.9, "growth_rate": 1.2, "eps": 0.1},
    {"betas": (0.0, 0.99), "d0": 1e-3, "growth_rate": math.inf},
    {"slice_p": 3},
]
SOAP = [
    ({}, FULL_RANK),
    ({"precondition_frequency": 3, "shampoo_beta": 0.8, "eps": 0.1, "maximize": True}, FULL_RANK),
    ({"normalize_gradient": True, "correct_bias": False, "weight_decay": 0.0}, FULL_RANK),
    (
        {"max_precondition_dim": 6, "precondition_1d": True},
        [(40, 5), (4, 9, 6), (9, 8), (2,), (9,)],
    ),
    ({"merge_dims": True, "max_precondition_dim": 6}, [(6, 2, 3), (2, 3, 9, 2)]),
    (
        {"merge_dims": True, "max_precondition_dim": 6, "data_format": "channels_last"},
        [(3, 2, 3, 2), (2, 3, 5)],
    ),
]
