"""The forms of a batch, and the models that read them.

A sample is a dict of the inputs `x`, the labels `y`, and whichever of `length` and `valid` its step needs.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

FORMS = ["tuple", "tuple", "dict", "dict", "nested dict", "dict inputs"]
KEYS = [("x", "y"), ("input", "target"), ("inputs", "labels"), ("signal", "answer")]


class TwoInputs(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        scores = self.net(inputs["values"])
        return scores * inputs["gain"].view(-1, *[1] * (scores.ndim - 1))


class GraphPooling(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        nodes, graph = self.net(inputs["nodes"]), inputs["graph"]
        pooled = nodes.new_zeros(int(graph.max()) + 1, nodes.shape[1])
        return pooled.index_add(0, graph, nodes) / 2


def draw_sizes(recipe, batch_size):
    """Return the ids in each of two or three batches. The last is the smallest."""
    count = batch_size * recipe.pick("full batches", [1, 2]) + batch_size // 2
    return [ids.tolist() for ids in torch.arange(count).split(batch_size)]


def draw_inputs(form, net, x):
    """Return the model for this form of batch, and each sample's inputs."""
    if form == "dict inputs":
        return TwoInputs(net), [{"values": row, "gain": 0.8 + 0.4 * torch.rand(())} for row in x]
    if form == "graphs":
        return GraphPooling(net), [torch.randn(2 + index % 4, len(row)) for index, row in enumerate(x)]
    return net, list(x)


class Batching:
    """Puts samples into a batch of the recipe's form, and takes the fields out again."""

    def __init__(self, recipe):
        self.form = recipe["batch"]
        self.x, self.y = recipe.pick("keys", KEYS) if self.form in ("dict", "nested dict") else KEYS[0]

    def inputs(self, rows):
        if self.form != "graphs":
            return default_collate(rows)
        graph = torch.repeat_interleave(torch.tensor([len(nodes) for nodes in rows]))
        return {"nodes": torch.cat(rows), "graph": graph}

    def collate(self, samples):
        x = self.inputs([sample["x"] for sample in samples])
        others = {key: torch.stack([sample[key] for sample in samples]) for key in samples[0] if key != "x"}
        y = others.pop("y")
        if self.form == "dict":
            return {self.x: x, self.y: y, **others}
        if self.form == "nested dict":
            return {"data": {self.x: x, **others}, "truth": {self.y: y}}
        return x, y, *others.values()

    def read(self, batch, other_names):
        if self.form == "dict":
            return batch[self.x], batch[self.y], {name: batch[name] for name in other_names}
        if self.form == "nested dict":
            data = batch["data"]
            return data[self.x], batch["truth"][self.y], {name: data[name] for name in other_names}
        return batch[0], batch[1], dict(zip(other_names, batch[2:], strict=True))

    def loader(self, inputs, fields, batch_size):
        samples = [{"x": x} | {key: fields[key][row] for key in fields} for row, x in enumerate(inputs)]
        return DataLoader(samples, batch_size, collate_fn=self.collate)
