"""Assigns each parameter of ``MuonAdamW`` to Muon or AdamW, by its layer or as the user says."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from stepwell.torch import compat
from stepwell.torch.arguments import plain
from stepwell.torch.muon import layers
from stepwell.torch.muon.output_layers import output_layers
from stepwell.types import Group

T = TypeVar("T")
Split = int | tuple[int, ...]
_EXAMPLES = {
    "adamw": 'lists the ends of names, as ["value_head"]',
    "layout": 'maps the ends of names to layouts, as {"experts.down_proj": "in_out"}',
    "split": 'maps the ends of names to parts, as {"qkv.weight": 3}',
}


class Role(NamedTuple):
    """How a parameter is optimized: by Muon or AdamW, with Muon's ``layout`` and ``split``.

    ``is_vector`` marks a bias or a norm layer's gain that is to get ``vector_weight_decay``.
    """

    use_muon: bool
    layout: str | None = None
    split: Split | None = None
    is_vector: bool = False


VECTORS = "of_vectors"  # A key by which `Roles` marks a group for `MuonAdamW`, which removes it.


@dataclass
class Place:
    """Where a parameter sits in its model. A tied parameter has several names and layers.

    Attributes:
        names: The parameter's full names, and the names of its layers.
        matrices: For each layer that holds it, its layout there, or ``None`` if it is no matrix for
            Muon.
        is_stack: True if it could be a stack of matrices.
        is_output: True if it belongs to an output head or a router.
    """

    names: list[str] = field(default_factory=list)
    matrices: list[layers.Matrix | None] = field(default_factory=list)
    is_stack: bool = False
    is_output: bool = False

    @property
    def matrix(self) -> layers.Matrix | None:
        """How Muon reads the weight's axes, or ``None`` unless every layer uses it as a matrix."""
        return self.matrices[0] if self.matrices and all(self.matrices) else None

    def is_named(self, end: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for name in self.names)

    def is_within(self, end: str) -> bool:
        """Tell whether the parameter's name, or that of a module around it, ends with ``end``."""
        return any(f".{end}." in f".{name}." for name in self.names)

    def look_up(self, by_end: Mapping[str, T]) -> T | None:
        """Return the value of the first key that one of the parameter's names ends with."""
        return next((value for end, value in by_end.items() if self.is_named(end)), None)


class Member(NamedTuple):
    """A parameter in a group. ``name`` is ``None`` if neither the group nor the model names it."""

    name: str | None
    param: Tensor
    place: Place


class Roles:
    """Splits parameter groups into Muon and AdamW groups. The arguments are ``MuonAdamW``'s."""

    def __init__(
        self,
        model: nn.Module | None = None,
        adamw: Iterable[str] | None = None,
        layout: Mapping[str, str] | None = None,
        split: Mapping[str, Split] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, but got {type(model)}")
        for argument, value in {"adamw": adamw, "layout": layout, "split": split}.items():
            kind = Iterable if argument == "adamw" else Mapping
            if value is not None and (isinstance(value, str) or not isinstance(value, kind)):
                raise TypeError(f"{argument} {_EXAMPLES[argument]}, but got {value!r}")
        self._model, self._adamw = model, list(adamw or ())
        self._layouts, self._splits = dict(layout or {}), dict(split or {})

    def divide(self, groups: Sequence[Group]) -> list[Group]:
        """Split each group into smaller ones that agree on ``use_muon``, ``layout`` and ``split``.

        Each new group keeps the original's other keys, such as ``lr``.
        """
        places = _places(self._model)  # Read anew, since the model may have gained layers.
        return [part for group in groups for part in self._divide(group, _members(group, places))]

    def check_usable(self, groups: Sequence[Group], *, needs_muon: bool) -> None:
        """Raise if a name in ``adamw``, ``layout`` or ``split`` matches no parameter.

        With ``needs_muon``, also raise if no weight would get Muon. Parameters of the model that
        are in none of the groups count too, since they may be added later.
        """
        places = _places(self._model)
        members = [(group, member) for group in groups for member in _members(group, places)]
        given = {id(member.param) for _, member in members}
        later = [place for key, place in places.items() if key not in given]
        hidden = [member.place for group, member in members if group["use_muon"]]
        hidden += [place for place in later if self._suits_muon(place, None)]
        for end in self._adamw:
            if not any(place.is_within(end) for place in [*later, *(m.place for _, m in members)]):
                raise ValueError(
                    f"adamw names {end!r}, but no parameter's or module's name ends with that; "
                    "check it against model.named_parameters()"
                )
        for argument, ends in (("layout", self._layouts), ("split", self._splits)):
            for end in ends:
                if not any(place.is_named(end) for place in hidden):
                    raise ValueError(
                        f"{argument} names {end!r}, but no hidden matrix's name ends with that. "
                        "Compare it with the names in model.named_parameters(). To "
                        "give Muon a weight that gets AdamW by default, put it in a group with "
                        "use_muon=True"
                    )
        if needs_muon and not hidden:
            raise ValueError(
                "no weight of this model would get Muon: apart from its outputs, it has none of "
                "torch.nn's Linear, attention or convolution layers. Scripted layers, and another "
                "library's own Linear, are not recognised. Use AdamW, or pass parameter groups "
                "that set use_muon=True or False. If the model is one part of a larger one, pass "
                "model_parallel"
            )

    def _divide(self, group: Group, members: Sequence[Member]) -> list[Group]:
        if not members:  # ZeroRedundancyOptimizer needs every group on every rank.
            return [group] if "use_muon" in group else []
        if "use_muon" not in group:
            self._check_decidable(group, members)
        parts: dict[Role, list[Member]] = {}
        for member in members:
            parts.setdefault(self._role(group, member), []).append(member)
        shared = {key: value for key, value in group.items() if key != "param_names"}
        divided = []
        for role in sorted(parts, key=lambda role: (not role.use_muon, role.is_vector)):
            params = [(x.name, x.param) if x.name is not None else x.param for x in parts[role]]
            keys = {"use_muon": role.use_muon, "layout": role.layout, "split": role.split}
            divided.append(shared | keys | {"params": params, VECTORS: role.is_vector})
            if "name" in group and len(parts) > 1:  # Lightning logs each group under its name.
                divided[-1]["name"] = f"{group['name']}/{_describe(role)}"
        return divided

    def _check_decidable(self, group: Group, members: Sequence[Member]) -> None:
        """Raise if a group without ``use_muon`` has a parameter that the model cannot classify."""
        if self._model is None:
            raise TypeError(
                "MuonAdamW cannot tell hidden matrices from embeddings by their names or shapes. "
                "Pass the model, as MuonAdamW(model) or MuonAdamW(params, model=model), or pass "
                "parameter groups that set use_muon=True or False"
            )
        for position, (name, param, place) in enumerate(members):
            if not place.matrices:
                raise ValueError(
                    f"parameter {name or position!r}, of shape {tuple(param.shape)}, is not in the "
                    "model; put it in a parameter group that sets use_muon=True or False"
                )
        # A frozen stack needs no layout. If it is unfrozen later, it gets AdamW.
        unknown = [
            (name, param)
            for name, param, place in members
            if param.requires_grad and place.is_stack and not self._is_excluded(place)
            if not self._suits_muon(place, group.get("layout"))
        ]
        if unknown:
            raise _unknown_layout(unknown)

    def _is_excluded(self, place: Place) -> bool:
        return place.is_output or any(map(place.is_within, self._adamw))

    def _suits_muon(self, place: Place, group_layout: str | None) -> bool:
        layout = place.look_up(self._layouts) or group_layout
        has_layout = place.is_stack and layout
        return bool(place.matrix or has_layout) and not self._is_excluded(place)

    def _role(self, group: Group, member: Member) -> Role:
        name, param, place = member
        if not group.get("use_muon", self._suits_muon(place, group.get("layout"))):
            is_ours_to_choose = group.keys().isdisjoint({"use_muon", "weight_decay"})
            return Role(False, is_vector=is_ours_to_choose and param.ndim < 2)
        if any(map(place.is_within, self._adamw)):
            raise ValueError(
                f"adamw names parameter {name!r}, but its group says use_muon=True; remove one of "
                "the two"
            )
        matrix = place.matrix or layers.Matrix()
        layout = place.look_up(self._layouts) or group.get("layout") or matrix.layout
        split = place.look_up(self._splits)
        split = plain(group.get("split") if split is None else split)
        if split is not None and matrix.unsplittable:
            raise ValueError(
                f"parameter {name!r} cannot be split, since {matrix.unsplittable}; "
                "remove it from split"
            )
        return Role(True, plain(layout), tuple(split) if isinstance(split, list) else split)


def _places(model: nn.Module | None) -> dict[int, Place]:
    """Return the names, layers and layout of each of a model's parameters, by its ``id``."""
    if model is None:
        return {}
    places: dict[int, Place] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet; run the model once first")
        places.setdefault(id(param), Place()).names.append(name)
    for path, layer in model.named_modules(remove_duplicate=False):
        for name, weight in layers.weights(layer):
            place = places[id(weight)]
            if _is_flattened(layer, name, weight):
                raise ValueError(
                    f"parameter {place.names[0]!r} was flattened by FullyShardedDataParallel or "
                    "DeepSpeed's ZeRO, so Muon cannot see its matrices; use fully_shard"
                )
            place.names += [path, f"{path}.{name}"]
            place.matrices.append(layers.as_matrix(layer, name, weight))
            place.is_stack = layers.is_stack(layer, weight)
    for output in output_layers(model):
        for param in output.parameters():
            if id(param) in places:
                places[id(param)].is_output = True
    return places


def _is_flattened(layer: nn.Module, name: str, param: Tensor) -> bool:
    """Tell whether FSDP or ZeRO has flattened a weight, so that its matrix shape is lost."""
    if compat.is_flat_parameter(param):
        return True
    # A parametrization may well compute a weight from vectors.
    is_plain_weight = layers.is_linear_weight(layer, name) and not is_parametrized(layer)
    return is_plain_weight and param.ndim == 1 and param.requires_grad


def _members(group: Group, places: Mapping[int, Place]) -> list[Member]:
    members, names = [], group.get("param_names", ())
    # ZeroRedundancyOptimizer gives each rank all the names, but only some parameters.
    if len(names) != len(group["params"]):
        names = ()
    for position, given in enumerate(group["params"]):
        name, param = given if isinstance(given, tuple) else (None, given)
        if not isinstance(param, Tensor):
            raise TypeError(f"an optimizer can only step tensors, but got {type(param)}")
        place = places.get(id(param), Place())
        if name is None:
            name = names[position] if names else next(iter(place.names), None)
        if name is not None:
            place.names += [name, name.removesuffix(".weight")]
        members.append(Member(name, param, place))
    return members


def _describe(role: Role) -> str:
    words = ["muon" if role.use_muon else "adamw", role.layout, "vectors" * role.is_vector]
    if role.split is not None:
        shares = role.split if isinstance(role.split, tuple) else (role.split,)
        words += ["split", *(f"{share:g}" for share in shares)]
    return "_".join(filter(None, words))


def _unknown_layout(stacks: Sequence[tuple[str | None, Tensor]]) -> ValueError:
    ends = list(dict.fromkeys(".".join(str(name).split(".")[-2:]) for name, _ in stacks))
    name, param = stacks[0]
    return ValueError(
        f"parameter {name!r}, of shape {tuple(param.shape)}, may be a stack of matrices, and its "
        f"layer does not say which axis is the output. If its axes are (matrix, output, input), "
        f"pass layout={dict.fromkeys(ends, 'out_in')}; if they are (matrix, input, output), use "
        f"'in_out' there; and if it is no stack of matrices, pass adamw={ends}"
    )
