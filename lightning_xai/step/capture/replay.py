"""A path as a function of each sample alone, for batches of any size, checked against what was recorded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_xai.model.batching import chunks, out_of_memory
from lightning_xai.model.inputs import kind_of, take
from lightning_xai.model.predictor import HALF_ROUNDING, Predictor, same_outputs
from lightning_xai.step.capture.path import LeftThePath, Path

Route = Callable[..., Tensor]  # (root, inputs, *extras) -> a row of scores per sample
_CHECKED_ROWS = 3


@dataclass(frozen=True)
class Replay:
    """A route along a path.

    Attributes:
        path: Takes the inputs, and then the extras.
        devices: Where the step had each of these.
        arrange: Makes a matrix of the path's result.
        size: How many samples the path was recorded with.
        sizes: What to do about numbers in it that count these: adapt them, leave them, or fill each batch up
            to that size.
    """

    path: Path
    devices: Sequence[torch.device | None]
    arrange: Callable[[Any], Tensor]
    size: int
    sizes: Literal["adapted", "kept", "filled"] = "filled"

    def __call__(self, root: nn.Module, *arguments: Any) -> Tensor:
        count = len(arguments[0])
        placed = [
            one.to(device) if isinstance(one, Tensor) and device is not None else one
            for one, device in zip(arguments, self.devices, strict=True)
        ]
        if self.sizes != "filled" and (
            count <= self.size or self.sizes == "adapted" or not self.path.has_sizes(1)
        ):
            scores = self.arrange(
                self.path.run(root, placed, (self.size, count) if self.sizes == "adapted" else None)
            )
        else:
            scores = torch.cat([self._filled(root, placed, rows) for rows in chunks(count, self.size)])
        return scores.to(arguments[0].device) if isinstance(arguments[0], Tensor) else scores

    def _filled(self, root: nn.Module, arguments: list[Any], rows: slice) -> Tensor:
        index = [min(row, rows.stop - 1) for row in range(rows.start, rows.start + self.size)]
        scores = self.arrange(self.path.run(root, [take(one, index) for one in arguments]))
        return scores[: rows.stop - rows.start] if len(scores) == self.size else scores[:0]

    def variants(self) -> list["Replay"]:
        """Return the ways to try, the slowest last."""
        if self.path.picks_rows:  # on a GPU, an index that is out of range would end the process
            return [self]
        adapted = [replace(self, sizes="adapted")] if self.path.has_sizes(self.size) else []
        # The number of classes can equal the batch's size, and adapting it would index out of range.
        kept = [replace(self, sizes="kept")]
        return [*kept, *adapted, self] if self.path.counts_up else [*adapted, *kept, self]


def first_faithful(
    routes: Sequence[Route], model: Predictor, inputs: Any, expected: Tensor, half_precision: bool = False
) -> Route:
    """Return the first route that gives a few samples their recorded scores, whatever is beside them.

    Args:
        routes: The ways to try.
        model: Has the root, the precision, the layout and the batch's extras.
        inputs: The batch.
        expected: Its recorded scores.
        half_precision: Whether the step computed in 16 bits of its own accord.

    Raises:
        ValueError: If none does. Its text is a clause that says why.
    """
    rows = list(range(len(expected)))[len(expected) > 1 :][: min(_CHECKED_ROWS, max(len(expected) - 2, 1))]
    rows *= 1 + (len(expected) <= 2)  # so that two rows are compared, and the batch's size is a new one

    def agrees(route: Route, batch: Any, rows: list[int], compared: int) -> bool:
        found = replace(model.rows(rows), call=partial(route, model.module))(batch)
        pair = found[:compared], expected[rows[:compared]]
        return len(found) == len(rows) and (
            same_outputs(*pair, HALF_ROUNDING) if half_precision else model.agree(*pair)
        )

    cause: Exception | None = None
    with model.observed():
        for route in routes:
            for batch in _with_a_stranger(take(inputs, [*rows, rows[-1]])):
                try:
                    if agrees(route, batch, [*rows, rows[-1]], len(rows)):
                        return route
                    break
                except Exception as error:  # a route can fail in any way on inputs that it has never had
                    if out_of_memory(error):
                        raise
                    cause = error
        if isinstance(cause, LeftThePath):
            raise cause
        everyone = list(range(len(expected)))
        try:
            mixes = agrees(routes[-1], take(inputs, everyone), everyone, len(everyone))
        except Exception as error:
            mixes, cause = True, error
    if mixes:
        raise ValueError(
            "a sample's prediction depends on the other samples of its batch or on its place there, as in an "
            "episode, a graph or a scaling by the whole batch" + (f" ({cause})" if cause else "")
        ) from cause
    raise ValueError(
        "calling the model again does not give the logits that were validated. If it is random, in train "
        "mode or under other weights during the step, make it deterministic there"
    )


def _with_a_stranger(batch: Any) -> Iterator[Any]:
    """Yield a batch with its last sample changed: far out of range, then mildly, then not at all.

    A scaling by the batch's largest value changes nothing while every image has a white pixel.
    """
    if kind_of(batch) in ("rows", "signals", "images"):
        last = batch[-1]
        changes = (
            [3 * last - 2 * last.mean() + 0.1 * last.abs().max(), last / 2]
            if last.is_floating_point()
            else [0 * last]
        )
        yield from (torch.cat([batch[:-1], changed[None]]) for changed in changes)
    yield batch
