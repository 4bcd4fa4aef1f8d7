"""Compiles a rule into torch's ``_foreach`` ops, each of which works on a list of tensors.

This package does not import torch: ``stepwell.torch.foreach`` runs the instructions. The CPU (the
host) computes the scalars, and the device computes the arrays. ``lowering.py`` ties the steps
together: ``stages``, ``folding``, ``selection`` and then ``placement``.
"""
