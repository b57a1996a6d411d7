"""Finding a model's feature maps, and reading their activations and gradients."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.model.compat import uncompiled_name
from lightning_xai.model.gradients import differentiate
from lightning_xai.model.isolation import hooked
from lightning_xai.model.predictor import Predictor
from lightning_xai.model.sites import Site, Survey, first_tensor
from lightning_xai.records.names import is_listed, suggest

Layer = str | nn.Module
_LIKELY_SITES = 2
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)


def _named_layers(model: Predictor) -> dict[str, nn.Module]:
    if model.module is None or isinstance(model.module, torch.jit.ScriptModule):
        raise TypeError(
            "Grad-CAM reads a layer through hooks, so `model` must be an nn.Module that is not TorchScript. "
            "Pass the module itself, or use saliency or occlusion."
        )
    named = model.module.named_modules()
    hookable = ((name, module) for name, module in named if not isinstance(module, torch.jit.ScriptModule))
    return {uncompiled_name(name): module for name, module in hookable if name}


def _resolve(layer: Layer, layers: Mapping[str, nn.Module]) -> str:
    if isinstance(layer, nn.Module):
        matches = [name for name, module in layers.items() if module is layer]
    else:
        matches = [layer] if layer in layers else [name for name in layers if name.endswith(f".{layer}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"`layer` {layer!r} is ambiguous. Give its full name: {', '.join(matches[:6])}.")
    raise ValueError(f"`layer` must name a submodule of the model, got {layer!r}. {suggest(layer, layers)}")


def sites_key(inputs: Tensor, layer: Layer | Sequence[Layer] | None) -> Hashable:
    """Return the name of a model's sites in its `memo`."""
    return (
        "sites",
        inputs.shape[1:],
        tuple(layer) if isinstance(layer, Sequence) and is_listed(layer) else layer,
    )


def find_sites(model: Predictor, inputs: Tensor, layer: Layer | Sequence[Layer] | None) -> list[Site]:
    """Return the sites of the named layers, or else the last feature map on which the output depends."""
    if (key := sites_key(inputs, layer)) not in model.memo:
        model.memo[key] = _find_sites(model, inputs, layer)
    sites: list[Site] = model.memo[key]
    return sites


def _find_sites(model: Predictor, inputs: Tensor, layer: Layer | Sequence[Layer] | None) -> list[Site]:
    layers = _named_layers(model)
    survey = Survey(model, layers, inputs)
    if not (sites := survey.sites) and survey.obstacle:
        raise ValueError(
            f"Grad-CAM cannot lay this model's feature maps over its input, because {survey.obstacle}. "
            "Use saliency or occlusion, or pass the part of the model that takes the image as it is."
        )
    if layer is None:
        return [
            _end_of_the_encoder(sites)
            if survey.has_positions and sites
            else _last_feature_map(model, inputs, sites)
        ]
    wanted = [layer] if isinstance(layer, str | nn.Module) else list(layer)
    if not wanted:
        raise ValueError("`layer` must name at least one layer, or be None to find one.")
    last_use = {site.name: site for site in sites}
    names = [_resolve(one, layers) for one in wanted]
    for name in names:
        if name not in last_use:
            raise ValueError(
                f"`layer` {name!r} gave no feature map: it did not run, or its output has no positions. "
                f"The last layers that give one are {list(last_use)[-4:]}."
            )
        dead = last_use[name].layout == "tokens" and not _is_live(model, inputs, last_use[name])
        if dead and _is_live(model, inputs, working := _last_feature_map(model, inputs, sites)):
            raise ValueError(
                f"The output does not depend on the patches at `layer` {name!r}, so its map would be empty: "
                f"no attention follows it. The last layer that works is {working.name!r}."
            )
    return [last_use[name] for name in dict.fromkeys(names)]


def _is_live(model: Predictor, inputs: Tensor, site: Site) -> bool:
    _, ((_, gradient),) = read_sites(model.rows(slice(1)), inputs[:1], [site], _any_score)
    return gradient is not None and bool(gradient.any())


def _any_score(outputs: Tensor) -> Tensor:
    return outputs.flatten(1).amax(1)  # not the first, which a step may have masked


def _suits(site: Site) -> bool:
    kind = type(site.module).__name__
    # In a transformer, only a norm layer is sure to hold the token stream, not keys or attention.
    return "Norm" in kind if site.layout == "tokens" else "Adaptive" not in kind


def _end_of_the_encoder(sites: Sequence[Site]) -> Site:
    """Return the last of the widest maps before any grows again.

    The last map of all is the prediction itself.
    """
    weighted = [place for place, site in enumerate(sites) if isinstance(site.module, _WEIGHTED)]
    inner = [site for site in sites[: max(weighted, default=0) or None] if _suits(site)] or sites
    # A detector's heads are side by side, and that for the boxes has no part in a score.
    inner = [site for site in inner if "backbone" in site.name.split(".")] or inner
    grows = (
        place
        for place in range(1, len(inner))
        if math.prod(inner[place].grid) > math.prod(inner[place - 1].grid)
    )
    return max(reversed(inner[: next(grows, None)]), key=lambda site: site.width)


def _last_feature_map(model: Predictor, inputs: Tensor, sites: Sequence[Site]) -> Site:
    candidates = [site for site in sites if _suits(site)] or sites
    one = model.rows(slice(1))
    for some in (candidates[-_LIKELY_SITES:], candidates):  # the last few need only a short backward pass
        _, read = read_sites(one, inputs[:1], some, _any_score, every_site=False)
        connected = [(site, g) for site, (_, g) in zip(some, read, strict=True) if g is not None]
        if any(bool(gradient.any()) for _, gradient in connected):
            break
    if not connected:
        raise ValueError(
            "Grad-CAM found no layer with a feature map on which the output depends. It needs convolutions "
            "or image patches; for other models use saliency or occlusion."
        )
    # After a transformer's last attention the patches no longer matter. A head of zeros hides this.
    live = [site for site, gradient in connected if bool(gradient.any())]
    return live[-1] if live else connected[-1][0]


def read_sites(
    model: Predictor,
    inputs: Tensor,
    sites: Sequence[Site],
    objective: Callable[[Tensor], Tensor],
    every_site: bool = True,
) -> tuple[Tensor, list[tuple[Tensor, Tensor | None]]]:
    """Return a batch's logits, and at each site the activation and the gradient of `objective(logits)`."""
    wanted = {(site.module, site.use) for site in sites}
    kept: dict[tuple[nn.Module, int], Tensor] = {}
    uses: dict[nn.Module, int] = {}
    logits = torch.empty(0)

    def keep(module: nn.Module, args: Any, output: Any) -> Any:
        uses[module] = uses.get(module, -1) + 1
        values = first_tensor(output)
        if (module, uses[module]) not in wanted or values is None:
            return None
        kept[module, uses[module]] = values if values.requires_grad else values.detach().requires_grad_()
        copy = kept[module, uses[module]].clone()  # for an in-place ReLU to overwrite
        return copy if values is output else type(output)([copy, *output[1:]])

    def forward() -> tuple[Tensor, list[Tensor]]:
        nonlocal logits
        uses.clear()
        with hooked({site.module: keep for site in sites}):
            logits = model(inputs.clone())
        return objective(logits), [kept[site.module, site.use] for site in sites]

    gradients = differentiate(forward, every_site)
    return logits.detach(), [
        (
            site.as_map(kept[site.module, site.use].detach()),
            None
            if grad is None
            else torch.cat([site.as_map(one) for one in grad.split(len(kept[site.module, site.use]))]),
        )
        for site, grad in zip(sites, gradients, strict=True)
    ]
