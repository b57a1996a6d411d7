"""The GradCAM callback."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_xai.callbacks.explainers.base import Explainer
from lightning_xai.callbacks.probing import Context
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.ranks import gather
from lightning_xai.engine.samples import Batch
from lightning_xai.functional.explanation import Explanation, Target
from lightning_xai.functional.gradients.grad_cam import VARIANT_NAMES, Variant, faithful_variant, grad_cam
from lightning_xai.model.compat import is_compiled
from lightning_xai.model.isolation import hooked
from lightning_xai.model.layers import Layer, find_sites, sites_key
from lightning_xai.model.sites import Site
from lightning_xai.model.speedups.head import HeadOnly, head_of, modules_before
from lightning_xai.records.names import check_choice
from lightning_xai.tasks.base import TaskModel


@dataclass(frozen=True)
class _Head:
    """What it takes to explain a batch from the activation that validation computed, and that activation."""

    layer: nn.Module
    before: list[nn.Module]
    shape: tuple[int, ...]
    captured: list[Any] = field(default_factory=list)


@dataclass
class _HeadSearch:
    head: _Head | None = None
    done: bool = False


class GradCAM(Explainer):
    """Follows where a layer's activations speak for a class.

    For all samples, it keeps the layer's activation from validation's own forward and runs only the head.

    Args:
        layer: A submodule's name or the end of it, or a list of these. By default the last feature map.
        variant: `"grad_cam"`, `"hires_cam"`, `"grad_cam++"`, or `"auto"`: Grad-CAM, unless averaging would
            cancel the gradients of this model's head, and then HiResCAM. The choice is made once per run,
            and the captions name it.
        batch_size: Samples per call of the model; by default chosen for the device.
        **shared: `samples`, `target`, `error_target`, `max_errors`, `pinned`, `every_n_epochs` and `name`,
            which `Explainer` describes.
    """

    kind, default_name = "GradCAM", "grad_cam"

    def __init__(
        self,
        layer: Layer | Sequence[Layer] | None = None,
        *,
        variant: Variant | Literal["auto"] = "auto",
        batch_size: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_choice("variant", variant, ("auto", *VARIANT_NAMES))
        self.layer, self.variant, self.batch_size = layer, variant, batch_size
        self._layers: list[str] = []
        # For the next pass, by names: the layer, the modules before it, the inputs' shape, and its site.
        self._last_head: tuple[str, list[str], tuple[int, ...], Site] | None = None

    @property
    def _chosen(self) -> Variant:
        return self.state.get("variant") or "grad_cam" if self.variant == "auto" else self.variant

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.belongs_to(trainer):
            self.state.pop("variant", None)  # it may be another model
            self._last_head = None
        super().setup(trainer, pl_module, stage)

    def _choose_variant(self, model: TaskModel, inputs: Tensor) -> None:
        if self.variant == "auto" and not self.state.get("variant"):
            self.state["variant"] = faithful_variant(model, inputs)

    def title(self) -> str:
        return f"{VARIANT_NAMES[self._chosen]} at {', '.join(self._layers)}"

    def explain(
        self,
        model: TaskModel,
        inputs: Tensor,
        target: Target | None,
        regions: Mapping[str, Tensor],
        context: Context,
    ) -> tuple[Explanation, dict[str, Tensor]]:
        if not context.rehearsal:
            self._choose_variant(model, inputs)
        size = self.batch_size or (len(inputs) if isinstance(model.call, HeadOnly) else None)
        result = grad_cam(model, inputs, target, layer=self.layer, variant=self._chosen, batch_size=size)
        self._layers = list(result.layers)
        return result, {}

    def prepare(self, current: Pass) -> None:
        modules = dict(current.root.named_modules())
        if self._last_head and not is_compiled(current.root):
            layer, before, shape, _ = self._last_head
            if {layer, *before} <= modules.keys():
                current.state(self.name, _HeadSearch).head = _Head(
                    modules[layer], [modules[name] for name in before], shape
                )

    def listen(self, current: Pass) -> AbstractContextManager[Any]:
        if not (head := current.state(self.name, _HeadSearch).head):
            return nullcontext()
        head.captured.clear()

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            head.captured.append(output.detach().clone() if isinstance(output, Tensor) else ())

        return hooked({head.layer: keep})

    def measure(self, batch: Batch, current: Pass) -> Mapping[str, Any]:
        if self.samples != "all":
            return super().measure(batch, current)
        search = current.state(self.name, _HeadSearch)
        if not search.done:
            search.done = True
            self._settle_head(search, batch, current)
        if current.rehearsal:
            return {}
        self._choose_variant(batch.model, batch.inputs)
        head, context = search.head, self.context(batch.inputs, current)
        if (
            head
            and [len(captured) for captured in head.captured] == [len(batch.ids)]
            and head.shape == batch.inputs.shape[1:]
        ):
            model = head_of(batch.model, head.layer, head.before, head.captured.pop())
            with suppress(Exception):  # without its early layers, a model can fail in any way
                result, figures = self._run(model, batch.inputs, batch.labels, batch.regions, context)
                if batch.model.agree(result.logits, batch.logits):
                    return self._keep_probes(result, figures, batch, current)
            search.head = self._last_head = None
        return super().measure(batch, current)

    def _settle_head(self, search: _HeadSearch, batch: Batch, current: Pass) -> None:
        """Keep the last pass's head, or else find it. Each batch's logits show whether it still holds."""
        if (head := search.head) and self._last_head and head.shape == batch.inputs.shape[1:]:
            batch.model.memo[sites_key(batch.inputs, self.layer)] = [
                replace(self._last_head[3], module=head.layer)
            ]
            return
        with batch.model.observed():
            first, *others = find_sites(batch.model, batch.inputs, self.layer)
            if (
                others
                or first.use
                or batch.logits.ndim > 2
                or first.layout == "tokens"
                or is_compiled(batch.model.module)
            ):
                search.head = self._last_head = None
            else:
                before = modules_before(batch.model, first.module, batch.inputs[:1])
                names = {one: name for name, one in current.root.named_modules()}
                search.head = _Head(first.module, before, batch.inputs.shape[1:])
                site = replace(first, module=nn.Identity())
                self._last_head = names[first.module], [names[one] for one in before], search.head.shape, site

    def finish(self, current: Pass) -> None:
        super().finish(current)
        variants, layers = zip(
            *gather(current.trainer, (self.state.get("variant"), self._layers)), strict=True
        )
        self.state["variant"], self._layers = next(filter(None, variants), None), max(layers, key=len)
