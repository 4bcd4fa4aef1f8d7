"""The float subclass that carries a manifest: a list of what a parameter group saved.

Distributed checkpoints refer to this class by its path, so it cannot move.
``checkpoint/manifests.py`` writes and reads the manifests.
"""

from typing import Any

import torch


class WithManifest(float):
    """A hyperparameter's value, with a list of the state and options that its group saved."""

    manifest: dict[str, Any]


torch.serialization.add_safe_globals([WithManifest])
