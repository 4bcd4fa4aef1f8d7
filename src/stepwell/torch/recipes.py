"""Any recipe as a torch optimizer."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from stepwell.plan.options import OPTIONS
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.hyperparams import unknown_name
from stepwell.rules.recipe import Recipe, require_recipe
from stepwell.torch.arguments import IMPLEMENTATIONS, TorchOptions
from stepwell.torch.checkpoint import foreign
from stepwell.torch.groups import misspelt_name
from stepwell.torch.interop.cycles import with_cycled_momentum
from stepwell.torch.modes import WithModes
from stepwell.torch.muon import layouts
from stepwell.types import Group, GroupView


class RecipeOptimizer(WithModes):
    """A ``torch.optim.Optimizer`` that can run any recipe.

    A recipe is an update rule with values for its hyperparameters, such as ``sw.adan(lr=1e-3)``.
    Use this class for a recipe that has no class of its own, or to give parameter groups different
    recipes.

    Args:
        params: Parameters or parameter groups, as in torch. A group may set ``"recipe"``,
            hyperparameters such as ``"lr"``, and options such as ``"clip_value"``.
        recipe: The recipe for each group that does not set ``"recipe"``.
        **options: Options such as ``clip_norm``. See the manual's Options page. You can also pass a
            hyperparameter such as ``lr``, which replaces the value in ``recipe``.

    Example:
        >>> import torch, stepwell as sw, stepwell.torch
        >>> table, head = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1)
        >>> opt = stepwell.torch.RecipeOptimizer(
        ...     [
        ...         {"params": table.parameters(), "recipe": sw.adagrad(lr=0.1)},
        ...         {"params": head.parameters()},
        ...     ],
        ...     sw.adamw(),
        ... )
        >>> head(table(torch.tensor([1, 5]))).sum().backward()
        >>> opt.step()
        >>> [group["lr"] for group in opt.param_groups]
        [0.1, 0.001]
    """

    def __init__(self, params: ParamsT, recipe: Recipe, **options: Unpack[TorchOptions]) -> None:
        # Accept hyperparameters as keywords, since some tools rebuild an optimizer from its
        # defaults.
        given, own = dict(options), require_recipe(recipe).hyperparams
        changes = {name: given.pop(name) for name in own if name in given}
        recipe = recipe.using(**changes) if changes else recipe
        super().__init__(params, {"recipe": recipe, **recipe.hyperparams})
        self._take_options(given)

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, as in torch.

        If the group sets ``"recipe"``, its default hyperparameters come from that recipe.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        defaults = self.defaults
        recipe = require_recipe(param_group.get("recipe", defaults["recipe"]))
        known = (*recipe.hyperparams, *OPTIONS, *IMPLEMENTATIONS)
        strange = param_group.keys() - {*known, "params", "recipe"}
        if param_group.keys() >= recipe.hyperparams.keys():
            # A reused group may have been given "betas" by the code below.
            strange.discard("betas")
        for key in strange:
            if key == "learning_rate" and "lr" in known:
                raise ValueError(f"{recipe.name} calls its rate 'lr', not 'learning_rate'")
            if (full := recipe.rule.full_name(key)) is not None:
                raise ValueError(f"in a group of {recipe.name}, write {full!r} in place of {key!r}")
            if key in defaults or misspelt_name(str(key), known):
                raise ValueError(unknown_name(recipe.name, "hyperparameter", key, known))
        # A group with its own recipe inherits the options, but no hyperparameter.
        if recipe is not defaults["recipe"]:
            # Schedulers that cycle the default recipe's betas expect them in every group.
            kept = {
                name: defaults[name]
                for name in (*OPTIONS, *IMPLEMENTATIONS, "betas")
                if name in defaults
            }
            self.defaults = {"recipe": recipe, **kept, **recipe.hyperparams}
        try:
            SettingReader(recipe).read(self.defaults | param_group)
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults

    def _recipe_of(self, group: Group) -> Recipe:
        return require_recipe(group["recipe"])

    def _hyperparams_of(self, group: Group) -> GroupView:
        recipe = self._recipe_of(group)
        return layouts.with_layout(recipe, with_cycled_momentum(recipe, group, self.defaults))

    def _check_groups(self, settings: Sequence[Setting], first: int = 0) -> None:
        super()._check_groups(settings, first)
        for number, group in enumerate(self.param_groups[first:], first):
            layouts.check_declared(self._recipe_of(group), number, group)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer state and the parameter groups, as in torch.

        In each returned group, ``"recipe"`` holds only the recipe's name, such as ``"adamw"``. To
        load the checkpoint, first build an optimizer with the same recipes.
        """
        with self.register_state_dict_post_hook(_name_recipes, prepend=True):
            return super().state_dict()

    def _restore_group(self, live: Group, saved: Group) -> Group:
        recipe = live["recipe"]
        if "recipe" not in saved:
            saved = foreign.translated(recipe, live, saved)
        elif saved["recipe"] != recipe.name:
            raise ValueError(
                f"a parameter group was saved by {saved['recipe']}, not by {recipe.name}. Load the "
                "checkpoint into an optimizer with the recipe that saved it. If you only renamed "
                f"the rule, set 'recipe' to {recipe.name!r} in that group of the checkpoint's "
                "param_groups"
            )
        kept = {name: live[name] for name in recipe.hyperparams}
        return {**kept, **super()._restore_group(live, saved), "recipe": recipe}

    def __repr__(self) -> str:
        # A recipe's own text has its first values, which the group may have changed since.
        text = super().__repr__()
        for recipe in set(map(self._recipe_of, self.param_groups)):
            text = text.replace(f" recipe: {recipe}\n", f" recipe: {recipe.name}\n")
        return text


def _name_recipes(_: object, state_dict: dict[str, Any]) -> None:
    for group in state_dict["param_groups"]:
        group["recipe"] = group["recipe"].name
