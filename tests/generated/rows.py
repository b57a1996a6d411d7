"""The ways in which a step orders its rows, and picks the positions that it judges."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence

IN_ANY_LAYOUT = ["whole", "whole", "whole", "flattened", "looped"]
WEIGHING = ["multiplied", "where"]
MASKING = ["indexed", "indexed", "indexed in a loop", *WEIGHING]
BY_LENGTH = ["packed", "sliced by length"]
ONE_BY_ONE = ["looped", "indexed in a loop", "sliced by length"]


def draw_rows(recipe, layout, ignoring=False):
    """Pick among the ways that suit a layout: "samples", "columns", "sequences" or "images"."""
    ways = {
        "samples": [*IN_ANY_LAYOUT, "whole", "whole", "indexed", *WEIGHING],
        "columns": [*IN_ANY_LAYOUT, "whole", *MASKING],
        "sequences": [*IN_ANY_LAYOUT, "cropped", *MASKING, *BY_LENGTH, *BY_LENGTH],
        "images": [*IN_ANY_LAYOUT, "cropped", "cropped", *MASKING],
    }[layout]
    if recipe["hidden"]:  # what is stored for later has had its mask applied
        return recipe.pick("rows", [way for way in ways if way not in WEIGHING])
    return recipe.pick("rows", ways + ["ignore_index"] * (2 * ignoring))


class Rows:
    """`missing` is the label that marks a position as left out, where the labels carry the mask."""

    def __init__(self, recipe, layout, missing):
        self.way, self.layout, self.missing = recipe["rows"], layout, missing
        self.mask = None
        if self.way in BY_LENGTH:
            self.mask = "length"
        elif self.way == "ignore_index":
            self.mask = "labels"
        elif self.way in MASKING:
            sources = ["valid", "labels"] + ["length"] * (layout == "sequences")
            self.mask = recipe.pick("mask from", sources)
        orders = [None] * (2 if layout == "sequences" else 8) + ["after the model"]
        self.order = recipe.pick("sorted", orders + ["before the model"] * (recipe["batch"] != "graphs"))
        self.field_names = ["valid"] * (self.mask == "valid")
        if self.order or self.mask == "length":
            self.field_names.append("length")

    def draw_fields(self, y):
        """Return the labels with the other fields of the batch, and the positions that truly count."""
        length = torch.randint(3, y.shape[1] + 1 if self.layout == "sequences" else 50, (len(y),))
        counted = torch.ones_like(y, dtype=torch.bool)
        if self.mask == "length":
            counted = torch.arange(y.shape[1]) < length[:, None]
        elif self.mask and self.layout == "samples":
            counted[torch.arange(len(y)) % 5 == 2] = False
        elif self.mask:
            counted = torch.rand(y.shape) < 0.7
            counted.view(len(y), -1)[:, 0] = True
        elif self.way == "cropped":
            counted = torch.zeros_like(counted)
            self.crop(counted).fill_(True)
        y = y.masked_fill(~counted, self.missing if self.mask == "labels" else 0)
        others = {"valid": counted, "length": length}
        return {"y": y} | {name: others[name] for name in self.field_names}, counted

    def predict(self, model, x, y, others):
        if not self.order:
            return model(x), y, others
        order = others["length"].argsort(descending=True)
        if self.order == "after the model":
            scores = model(x)[order]
        else:
            scores = model({key: x[key][order] for key in x} if isinstance(x, dict) else x[order])
        return scores, y[order], {name: values[order] for name, values in others.items()}

    def crop(self, values):
        return values[..., 2:-1, 1:-2] if self.layout == "images" else values[:, 2:]

    def keep(self, y, others):
        if self.mask == "valid":
            return others["valid"]
        if self.mask == "length":
            return torch.arange(y.shape[1], device=y.device) < others["length"][:, None]
        return ~y.isnan() if self.missing is torch.nan else y != self.missing

    def pieces(self, scores, y, others):
        """Return (scores, labels, mask) for each part that is judged. A mask has yet to be applied."""
        if self.way == "whole":
            return [(scores, y, None)]
        if self.way == "cropped":
            return [(self.crop(scores), self.crop(y), None)]
        if self.way == "looped":
            return [(scores[row : row + 1], y[row : row + 1], None) for row in range(len(y))]
        if self.way in (*WEIGHING, "ignore_index"):
            return [(scores, y, self.keep(y, others))]
        if self.way == "packed":
            options = {"batch_first": True, "enforce_sorted": bool(self.order)}
            packed = [pack_padded_sequence(one, others["length"].cpu(), **options) for one in (scores, y)]
            return [(packed[0].data, packed[1].data, None)]
        if self.way == "sliced by length":
            return [(scores[row, :end], y[row, :end], None) for row, end in enumerate(others["length"])]
        if self.layout == "images" and scores.ndim > y.ndim:
            scores = scores.permute(0, 2, 3, 1)
        if self.way == "flattened":
            return [(scores.reshape(-1, *scores.shape[y.ndim :]), y.flatten(), None)]
        keep = self.keep(y, others)
        if self.way == "indexed":
            return [(scores[keep], y[keep], None)]
        return [(one[mask], true[mask], None) for one, true, mask in zip(scores, y, keep, strict=True)]

    def total(self, values, keep):
        """Return the sum of the values under a mask, and their number."""
        if keep is None:
            return values.sum(), values.numel()
        masked = torch.where(keep, values, 0) if self.way == "where" else values * keep
        return masked.sum(), keep.sum()

    def mean(self, values, keep):
        total, count = self.total(values, keep)
        return total / count
