"""Each metric as people compute it: from counts by hand, with torchmetrics, and in NumPy.

`counts` can be added up over batches, and `value` turns them into the metric.
"""

import numpy as np
import torch
import torchmetrics
import torchmetrics.functional as tm


class AbsoluteError:
    scalar = "mae"

    def __init__(self, rows):
        self.rows = rows

    def counts(self, predicted, y, keep):
        return self.rows.total((predicted - y).abs(), keep)

    def value(self, total, count):
        return total / count

    def metric(self):
        return torchmetrics.MeanAbsoluteError()

    def function(self, predicted, y):
        return tm.mean_absolute_error(predicted.contiguous(), y.contiguous())

    def numpy(self, predicted, y):
        return np.abs(predicted - y).mean()


class Accuracy:
    """`options` are those of torchmetrics."""

    def __init__(self, rows, scalar, options):
        self.rows, self.scalar, self.options = rows, scalar, options

    def counts(self, predicted, y, keep):
        return self.rows.total((predicted == y).float(), keep)

    def value(self, total, count):
        return total / count

    def metric(self):
        return torchmetrics.Accuracy(**self.options)

    def function(self, predicted, y):
        return tm.accuracy(predicted, y, **self.options)

    def numpy(self, predicted, y):
        return (predicted == y).mean()


class Overlap:
    """The mean IoU of those of `classes` that are labelled or predicted."""

    scalar = "miou"

    def __init__(self, rows, classes, options, by_confusions=False):
        self.rows, self.classes, self.options, self.by_confusions = rows, classes, options, by_confusions

    def counts(self, predicted, y, keep):
        if self.by_confusions and keep is None:
            size = max(self.classes) + 1
            confusions = torch.bincount((y * size + predicted).flatten(), minlength=size**2).view(size, size)
            both = confusions.diag()
            return both[self.classes], (confusions.sum(0) + confusions.sum(1) - both)[self.classes]
        masks = [(predicted == one, y == one) for one in self.classes]
        both = [self.rows.total((found & true).float(), keep)[0] for found, true in masks]
        either = [self.rows.total((found | true).float(), keep)[0] for found, true in masks]
        return torch.stack(both), torch.stack(either)

    def value(self, both, either):
        return (both / either).nanmean()

    def metric(self):
        return torchmetrics.JaccardIndex(**self.options)

    def function(self, predicted, y):
        return tm.jaccard_index(predicted, y, **self.options)

    def numpy(self, predicted, y):
        masks = [(predicted == one, y == one) for one in self.classes]
        return np.mean([(a & b).sum() / (a | b).sum() for a, b in masks if (a | b).any()])
