"""An axolotl plugin that trains with stepwell's AdamW and 8-bit state.

Put this file on the Python path, and add ``plugins: [axolotl_plugin.Stepwell]`` to the config.
"""

from axolotl.integrations.base import BasePlugin

import stepwell.torch


class Stepwell(BasePlugin):
    def post_trainer_create(self, cfg, trainer):
        trainer.optimizer_cls_and_kwargs = stepwell.torch.AdamW, {"state_dtype": "int8"}
