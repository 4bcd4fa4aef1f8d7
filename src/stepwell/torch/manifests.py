"""The float subclass that carries a manifest: a list of what a parameter group saved.

Distributed checkpoints refer to this class by its path, so it cannot move.
``checkpoint/manifests.py`` writes and reads the manifests.
"""

from typing import Any

import torch


class WithManifest(float):
    """A float hyperparameter that also carries a list of what its parameter group saved.

    That list, ``manifest``, names the state keys and options. It lets a load detect any that
    ``torch.distributed.checkpoint`` has silently dropped.
    """

    manifest: dict[str, Any]


torch.serialization.add_safe_globals([WithManifest])
