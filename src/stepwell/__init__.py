"""Gradient-descent optimizers: write a rule once, and run it as fused kernels."""

from stepwell.arrays.optimizer import Optimizer
from stepwell.engine.explain import explain
from stepwell.engine.rows import Rows
from stepwell.graph.calls import call
from stepwell.graph.ops import (
    abs,
    clip,
    exp,
    floor,
    log,
    maximum,
    minimum,
    pow,
    sign,
    sqrt,
    square,
    tanh,
    where,
)
from stepwell.graph.reductions import max, mean, norm, row_mean, sum, total
from stepwell.rules.adabelief import adabelief
from stepwell.rules.adadelta import adadelta
from stepwell.rules.adafactor import adafactor
from stepwell.rules.adagrad import adagrad, rowwise_adagrad
from stepwell.rules.adam import adam, adamw
from stepwell.rules.adamax import adamax
from stepwell.rules.adan import adan
from stepwell.rules.ademamix import ademamix
from stepwell.rules.adopt import adopt
from stepwell.rules.asgd import asgd
from stepwell.rules.came import came
from stepwell.rules.layerwise import lamb, lars
from stepwell.rules.lion import lion
from stepwell.rules.mars import mars
from stepwell.rules.matched_muon import matched_muon
from stepwell.rules.modifiers import Assign
from stepwell.rules.muon import muon
from stepwell.rules.nadam import nadam
from stepwell.rules.prodigy import prodigy
from stepwell.rules.radam import radam
from stepwell.rules.recipe import Recipe
from stepwell.rules.regularized import adagrad_da, ftrl, proximal_adagrad
from stepwell.rules.rmsprop import rmsprop
from stepwell.rules.rowwise_adam import rowwise_adam
from stepwell.rules.rprop import rprop
from stepwell.rules.rule import Rule, rule
from stepwell.rules.schedule_free import schedule_free_adamw
from stepwell.rules.sgd import sgd
from stepwell.rules.slots import Slot
from stepwell.rules.soap import soap
from stepwell.rules.wrapper import wrapper
from stepwell.rules.wrappers import cautious, cautious_decay, lookahead

__version__ = "0.3.0"

__all__ = [
    "Assign",
    "Optimizer",
    "Recipe",
    "Rows",
    "Rule",
    "Slot",
    "abs",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adagrad_da",
    "adam",
    "adamax",
    "adamw",
    "adan",
    "ademamix",
    "adopt",
    "asgd",
    "call",
    "came",
    "cautious",
    "cautious_decay",
    "clip",
    "exp",
    "explain",
    "floor",
    "ftrl",
    "lamb",
    "lars",
    "lion",
    "log",
    "lookahead",
    "mars",
    "matched_muon",
    "max",
    "maximum",
    "mean",
    "minimum",
    "muon",
    "nadam",
    "norm",
    "pow",
    "prodigy",
    "proximal_adagrad",
    "radam",
    "rmsprop",
    "row_mean",
    "rowwise_adagrad",
    "rowwise_adam",
    "rprop",
    "rule",
    "schedule_free_adamw",
    "sgd",
    "sign",
    "soap",
    "sqrt",
    "square",
    "sum",
    "tanh",
    "total",
    "where",
    "wrapper",
]
