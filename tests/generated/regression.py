"""Steps that predict quantities: one, several, a sequence or a map."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from generated.batches import FORMS, Batching, draw_inputs, draw_sizes
from generated.cases import Case, averaged
from generated.figures import AbsoluteError
from generated.modules import LATE, Generated, Judging, draw_loss, draw_style
from generated.rows import Rows, draw_rows

LAYOUTS = {
    "one output": "samples",
    "one column": "samples",
    "several outputs": "columns",
    "sequence": "sequences",
    "dense map": "images",
}
QUANTILES = [0.1, 0.5, 0.9]
LOSSES = {"squared": F.mse_loss, "smooth": F.smooth_l1_loss, "huber": F.huber_loss}
BEFORE_THE_MASK = {
    "nothing": lambda values: values,
    "clamped": lambda values: values.clamp(2.5, 3.5),
    "scaled": lambda values: values * 2 + 1,
    "softplus": F.softplus,
}
# Each is given the predictions and the labels. The first four treat every value alike.
AFTER_THE_MASK = {
    "nothing": lambda predicted, y: (predicted, y),
    "clamped": lambda predicted, y: (predicted.clamp(2.7, 7.2), y),
    "scaled": lambda predicted, y: (predicted * 1.1, y),
    "unscaled": lambda predicted, y: (predicted * 20 + 100, y * 20 + 100),
    "median scaling": lambda predicted, y: (predicted * y.median() / predicted.median(), y),
    "summed to a count": lambda predicted, y: (predicted.sum((1, 2, 3)), y.sum((1, 2, 3))),
}


def draw_after_the_mask(recipe):
    if recipe["style"] in LATE:
        return recipe.pick("after the mask", ["unscaled" if recipe["hidden"] else "nothing"])
    options = ["nothing", "nothing", "nothing", "clamped", "scaled", "unscaled", "unscaled"]
    if recipe["kind"] == "dense map" and recipe["rows"].startswith("indexed"):
        options += ["median scaling"] * 3
    if recipe["kind"] == "dense map" and recipe["rows"] in ("whole", "cropped", "looped"):
        options += ["summed to a count"] * 3
    return recipe.pick("after the mask", options)


def draw_model(kind, count, has_quantiles):
    """Return a network whose outputs lie around 3, and its inputs."""
    if kind == "dense map":
        net, x = nn.Conv2d(3, 1, 3, padding=1), torch.randn(count, 3, 12, 10)
    else:
        net = nn.Linear(6, 3 if has_quantiles or kind == "several outputs" else 1)
        x = torch.randn(count, 9, 6) if kind == "sequence" else torch.randn(count, 6)
    net.bias.copy_(torch.tensor([2.0, 3.0, 4.0]) if has_quantiles else torch.tensor(3.0))
    return net, x


def loss_function(name, rows):
    def loss(predicted, y, keep):
        if name == "pinball":
            levels, errors = predicted.new_tensor(QUANTILES), y.unsqueeze(-1) - predicted
            return rows.mean(torch.max(levels * errors, (levels - 1) * errors).mean(-1), keep)
        if keep is None:
            return LOSSES[name](predicted, y)
        return rows.mean(LOSSES[name](predicted, y, reduction="none"), keep)

    return loss if name else None


def true_errors(recipe, predicted, labels, counted, batches):
    """Return each sample's absolute errors, by id."""
    after, errors = recipe["after the mask"], {}
    for batch in batches:
        for index in batch:
            found, true = predicted[index][counted[index]], labels[index][counted[index]]
            if after == "summed to a count":
                found, true = found.sum()[None], true.sum()[None]
            elif after == "median scaling":
                ids = batch if recipe["rows"] == "indexed" else [index]
                found = found * labels[ids][counted[ids]].median() / predicted[ids][counted[ids]].median()
            else:
                found, true = AFTER_THE_MASK[after](found, true)
            errors[index] = (found - true).abs().double().numpy()
    return errors


def regression(recipe):
    kind = recipe.pick("kind", [*LAYOUTS, "sequence", "dense map", "dense map"])
    layout = LAYOUTS[kind]
    recipe.pick("batch", FORMS + ["graphs"] * (layout in ("samples", "columns")))
    batches = draw_sizes(recipe, 10)
    way, style = draw_rows(recipe, layout), draw_style(recipe)
    missing = [-1.0] if way == "multiplied" else [-1.0, torch.nan]
    rows = Rows(recipe, layout, recipe.pick("missing label", [0.0] if kind == "dense map" else missing))
    batching, after = Batching(recipe), AFTER_THE_MASK[draw_after_the_mask(recipe)]
    has_quantiles = (
        kind in ("one output", "sequence") and style not in LATE and recipe.chance("quantiles", 0.25)
    )
    loss = recipe.pick("loss", ["pinball"]) if has_quantiles else draw_loss(recipe, LOSSES)
    before = BEFORE_THE_MASK[recipe.pick("before the mask", ["nothing", "nothing", *BEFORE_THE_MASK])]
    name = recipe.pick("name", ["val_mae", "val_mae", "val/MAE"])

    def head(outputs):
        return before(outputs.squeeze(-1) if kind in ("one output", "sequence") else outputs)

    def point(outputs):
        return outputs[..., 1] if has_quantiles else outputs

    net, inputs = draw_inputs(recipe["batch"], *draw_model(kind, batches[-1][-1] + 1, has_quantiles))
    predicted = point(head(net(batching.inputs(inputs))))
    noise = 0.1 + torch.rand(len(inputs), *[1] * (predicted.ndim - 1))  # each sample is as hard as no other
    labels = (predicted + noise * (torch.randn_like(predicted) + 0.5)).clamp(min=0.1)
    fields, counted = rows.draw_fields(labels)
    errors = true_errors(recipe, predicted, labels, counted, batches)

    def value(ids):
        return np.concatenate([errors[index] for index in ids]).mean()

    judging = Judging(name, AbsoluteError(rows), loss_function(loss, rows), point, after)
    return Case(
        recipe=recipe,
        module=Generated(recipe, net, head, batching, rows, judging),
        loader=batching.loader(inputs, fields, len(batches[0])),
        logged_name=name,
        logged_truth=averaged(recipe["pooling"], batches, value),
        scalar="mae",
        truth=averaged("pooled", batches, value),
        column="loss",
        sample_truths={index: own.mean() for index, own in errors.items() if len(own)},
    )
