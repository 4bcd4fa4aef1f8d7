"""The optimizers' maths, and the types that describe it.

A rule is an update function such as Adam's. A recipe is a rule with values for its hyperparameters.
Modifiers (weight decay and ``maximize``) are options that every rule gets.
"""
