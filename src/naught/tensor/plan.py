"""Decides which layers of a model are split over tensor ranks, and how. It changes nothing."""

from __future__ import annotations

import enum
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from naught.errors import ConfigError, NaughtWarning
from naught.mesh import Split
from naught.quantized import packed_linear


class SplitKind(enum.Enum):
    """Along what a layer is split."""

    COLUMN = enum.auto()  # a rank computes some of the output's features
    ROW = enum.auto()  # a rank takes some of the input's features, and the outputs add up
    TABLE = enum.auto()  # a rank has some rows of an embedding


class Style(NamedTuple):
    """How one layer is split. One that `opens` returns sharded activations, and one that `closes` takes them."""

    kind: SplitKind
    whole: bool = False  # the activation on the layer's split side is replicated, not sharded
    sections: int = 1  # fused projections, such as q, k and v, that are each split

    @property
    def opens(self) -> bool:
        return self.kind is SplitKind.COLUMN and not self.whole

    @property
    def closes(self) -> bool:
        return self.kind is SplitKind.ROW and not self.whole


# transformers' names for torch's ColwiseParallel and RowwiseParallel. None leaves a layer replicated.
STYLES: Mapping[str, Style | None] = {
    "colwise": Style(SplitKind.COLUMN),
    "colwise_gather_output": Style(SplitKind.COLUMN, whole=True),
    "packed_colwise": Style(SplitKind.COLUMN, sections=2),
    "qkv_colwise": Style(SplitKind.COLUMN, sections=3),
    "rowwise": Style(SplitKind.ROW),
    "rowwise_split_input": Style(SplitKind.ROW, whole=True),
    "embedding_rowwise": Style(SplitKind.TABLE),
    "replicate": None,
}
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    # Any parameter that is not split gets the sum of its copies' gradients, so these need nothing of their own.
    "replicated_with_grad_allreduce": "replicate",
    "mla_kv_a_proj": "replicate",
}
_GPT2 = {
    "wte": "embedding_rowwise",
    "h.*.attn.c_attn": "qkv_colwise",
    "h.*.attn.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = ("num_heads", "n_head", "n_heads", "num_attention_heads", "num_key_value_heads", "n_kv_heads")
_WIDTHS = ("split_size", "all_head_size")


@dataclass
class TensorPlan:
    """The layers of one model that are split over `ranks` tensor ranks, with the split of each parameter."""

    ranks: int
    names: dict[nn.Module, str]
    styles: dict[nn.Module, Style] = field(default_factory=dict)  # as the model calls them: a layer, or its adapter
    layers: dict[nn.Module, Style] = field(default_factory=dict)  # those whose weights are split
    splits: dict[int, Split] = field(default_factory=dict)  # by a parameter's id
    counts: list[tuple[nn.Module, str]] = field(default_factory=list)  # attributes to divide by the ranks

    def takes_whole_input(self, block: nn.Module) -> bool:
        """Whether a block's input is sure to be the same on all tensor ranks."""
        first = next((self.styles[module] for module in block.modules() if module in self.styles), None)
        return first is not None and not first.closes


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer keeps its weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def make_plan(roots: Sequence[tuple[str, nn.Module]], given: Mapping[str, Any] | None, ranks: int) -> TensorPlan:
    plan = TensorPlan(
        ranks, {module: name for prefix, root in roots for name, module in root.named_modules(prefix=prefix)}
    )
    adjusted: set[nn.Module] = set()  # transformers' own plans go with code that finds the heads by shape
    if given is None:
        chosen = [each for _, root in roots for each in _styles_of_model(root, adjusted)]
    else:
        chosen = list(_styles_given([root for _, root in roots], given))
        adjusted = set(plan.names)
    for module, style in dict(chosen).items():
        if style is not None:
            _add(plan, module, style)
    if not plan.layers:
        raise ConfigError(
            f"tensor_parallel={ranks} has nothing to split: {type(roots[0][1]).__name__} has no tp_plan of its own. "
            'Say which layers to split, as in tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    _follow_ties(plan)
    for parent in plan.names:
        _check_heads(plan, parent, parent in adjusted)
    if given is None:
        _warn_if_mostly_replicated(
            plan, {name: p for prefix, root in roots for name, p in root.named_parameters(prefix)}
        )
    return plan


def _warn_if_mostly_replicated(plan: TensorPlan, parameters: Mapping[str, nn.Parameter]) -> None:
    """A mixture of experts has a plan for its attention alone."""
    whole = {name: each.numel() for name, each in parameters.items() if id(each) not in plan.splits}
    if (share := sum(whole.values()) / sum(each.numel() for each in parameters.values())) > 0.5:
        warnings.warn(
            f"The model's own tp_plan leaves {share:.0%} of its weights whole on every tensor rank, such as "
            f"{max(whole, key=whole.__getitem__)}. expert_parallel, or stage 3 with more data ranks, may save memory.",
            NaughtWarning,
            stacklevel=1,
        )


def matching_modules(root: nn.Module, pattern: str) -> list[nn.Module]:
    expression = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    return [module for name, module in root.named_modules(remove_duplicate=False) if expression.fullmatch(name)]


def _style(word: Any, pattern: str) -> Style | None:
    if type(word).__name__ in ("ColwiseParallel", "RowwiseParallel"):
        (before,), (after,) = word.input_layouts, word.output_layouts
        if type(word).__name__ == "ColwiseParallel" and before.is_replicate():
            word = "colwise_gather_output" if after.is_replicate() else "colwise" if after.is_shard(-1) else word
        elif type(word).__name__ == "RowwiseParallel" and after.is_replicate():
            word = "rowwise_split_input" if before.is_replicate() else "rowwise" if before.is_shard(-1) else word
    if not isinstance(word, str) or (word := _SYNONYMS.get(word, word)) not in STYLES:
        raise ConfigError(
            f"The tensor plan gives {pattern} the style {word!r}, which naught does not have. Pass a tensor_plan "
            f"that uses only {', '.join(STYLES)}."
        )
    return STYLES[word]


def _styles_given(roots: Sequence[nn.Module], given: Mapping[str, Any]) -> Iterator[tuple[nn.Module, Style | None]]:
    for pattern, word in given.items():
        style = _style(word, pattern)
        if not (modules := [module for root in roots for module in matching_modules(root, pattern)]):
            names = (name for root in roots for name, module in root.named_modules() if _is_layer(module))
            known = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))
            raise ConfigError(f"tensor_plan names {pattern!r}, which is no module. Layers: {', '.join(known[:24])}.")
        yield from ((module, style) for module in modules)


def _styles_of_model(module: nn.Module, adjusted: set[nn.Module]) -> Iterator[tuple[nn.Module, Style | None]]:
    """The plans of the outermost modules that have one. The class is checked, since wrappers forward attributes."""
    model: Any = module
    own = dict(model.tp_plan or {}) if hasattr(type(module), "tp_plan") else {}
    if hasattr(type(module), "tp_plan") and getattr(getattr(model, "config", None), "model_type", "") == "gpt2":
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        own = {prefix + pattern: word for pattern, word in _GPT2.items()} | {"lm_head": "colwise_gather_output"}
        adjusted.update(module.modules())
    elif not own:
        for child in module.children():
            yield from _styles_of_model(child, adjusted)
    for pattern, word in own.items():
        owner, _, attribute = pattern.rpartition(".")
        bare = any(isinstance(getattr(each, attribute, None), nn.Parameter) for each in matching_modules(module, owner))
        if bare and _style(word, pattern) is not None:
            raise ConfigError(
                f"The tp_plan of {type(module).__name__} splits the parameter {pattern}, but naught splits only "
                "linear layers and embeddings. Pass a tensor_plan that leaves its module whole."
            )
        yield from ((each, _style(word, pattern)) for each in matching_modules(module, pattern))


def _is_linear(module: nn.Module) -> bool:
    return (type(module).forward is nn.Linear.forward and not packed_linear(module)) or is_transposed(module)


def _is_layer(module: nn.Module) -> bool:
    return _is_linear(module) or isinstance(module, nn.Embedding)


def _add(plan: TensorPlan, module: nn.Module, style: Style) -> None:
    layers, base = [module], getattr(module, "base_layer", None)
    if base is not None and _is_linear(base) and all(n.startswith(("lora_A.", "lora_B.")) for n in _extras(module)):
        # Of LoRA's two factors, the one on the split side is split as the layer is.
        factors: Any = module.lora_B if style.kind is SplitKind.COLUMN else module.lora_A
        layers = [base, *factors.values()]
    elif isinstance(module, nn.Embedding) and style.kind is SplitKind.ROW:
        style = Style(SplitKind.TABLE)
    plan.styles[module] = style
    for layer in layers:
        _split(plan, layer, style)


def _extras(adapter: nn.Module) -> list[str]:
    return [name for name, _ in adapter.named_parameters() if not name.startswith("base_layer.")]


def _split(plan: TensorPlan, layer: nn.Module, style: Style) -> None:
    name, parameters = plan.names[layer], dict(layer.named_parameters())
    if style.kind is SplitKind.TABLE:
        fits = isinstance(layer, nn.Embedding) and layer.max_norm is None and not layer.scale_grad_by_freq
    else:
        fits = _is_linear(layer)
    if not fits or set(parameters) - {"bias"} != {"weight"}:
        raise ConfigError(
            f"The tensor plan splits {name}, a {type(layer).__name__}, in a way that does not fit it. naught splits a "
            "plain nn.Linear or Conv1D (with or without LoRA, but not quantized) colwise or rowwise, and a plain "
            "nn.Embedding rowwise. Pass a tensor_plan that leaves it out."
        )
    plan.layers[layer] = style
    dims = {"weight": int((style.kind is SplitKind.ROW) != is_transposed(layer))}
    dims |= {"bias": 0} if "bias" in parameters and style.kind is SplitKind.COLUMN else {}
    for key, dim in dims.items():
        shape = tuple(parameters[key].shape)
        if shape[dim] % style.sections or shape[dim] < style.sections * plan.ranks:
            parts = f" in each of {style.sections} equal parts" * (style.sections > 1)
            raise ConfigError(
                f"{name} has {shape[dim]} features, which cannot give {plan.ranks} tensor ranks some{parts}. "
                "Lower tensor_parallel, or pass a tensor_plan that leaves it out."
            )
        split = Split(shape, dim, plan.ranks, sections=style.sections)
        if plan.splits.setdefault(id(parameters[key]), split) != split:
            raise ConfigError(f"The tensor plan splits {name}.{key} in one way, and a layer tied to it in another.")


def _follow_ties(plan: TensorPlan) -> None:
    """A head and an embedding that are one matrix are split together, though the plan names only one."""
    for module, name in plan.names.items():
        tied = [key for key, each in module.named_parameters(recurse=False) if id(each) in plan.splits]
        if tied and module not in plan.layers:
            if tied != ["weight"] or not _is_layer(module):
                raise ConfigError(
                    f"{name}.{tied[0]} is tied to a layer that the tensor plan splits, but a {type(module).__name__} "
                    "cannot be split. Pass a tensor_plan that leaves both out."
                )
            _add(plan, module, Style(SplitKind.COLUMN, whole=True) if _is_linear(module) else Style(SplitKind.TABLE))


def _numbers(module: nn.Module, names: Sequence[str]) -> dict[str, int]:
    return {name: value for name in names if type(value := vars(module).get(name)) is int and value > 0}


def _check_heads(plan: TensorPlan, parent: nn.Module, adjust: bool) -> None:
    """A head must lie on one rank. An attention module's own head counts are noted, to be divided by the ranks."""
    widths = {}
    for child in parent.children():
        if child in plan.styles and plan.styles[child].opens:
            split = plan.splits[id(getattr(child, "base_layer", child).weight)]
            widths[plan.names[child]] = split.shape[split.dim] // split.sections
    if not widths:
        return
    size = next(iter(_numbers(parent, _HEAD_SIZES).values()), None)
    heads = {name: width // size for name, width in widths.items() if size and width % size == 0}
    counts = {key: n for key, n in _numbers(parent, _HEAD_COUNTS).items() if n in heads.values() or not size}
    heads |= {plan.names[parent] or "the model": min(counts.values())} if counts and not size else {}
    for name, count in sorted(heads.items(), key=lambda each: each[1]):
        if count % plan.ranks:
            which = "key-value heads" if count < max([*heads.values(), *counts.values()]) else "attention heads"
            fitting = [each for each in range(1, count + 1) if all(n % each == 0 for n in heads.values())]
            raise ConfigError(
                f"tensor_parallel={plan.ranks} does not divide the {count} {which} of {name}, and a head cannot be "
                f"split. Set tensor_parallel to one of {fitting}, or pass a tensor_plan that leaves attention out."
            )
    if adjust:
        sizes = [key for key, width in _numbers(parent, _WIDTHS).items() if width in widths.values()]
        plan.counts += [(parent, key) for key in [*counts, *sizes]]
