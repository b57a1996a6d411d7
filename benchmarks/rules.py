"""Anchors against anchor-exp."""

import re

import numpy as np
import torch
from anchor.anchor_base import AnchorBaseBeam
from anchor.anchor_tabular import AnchorTabularExplainer
from harness import race
from surrogates import reviews
from tables import census, other_tables
from workloads import workload

import lightning_xai as xai
from lightning_xai import functional as F


def peer_rule_holds(conditions, table, rows):
    holds = np.ones(len(rows), bool)
    for condition in conditions:
        low, name, relation, value = re.fullmatch(r"(?:(\S+) < )?(\S+) (=|<=|>) (.+)", condition).groups()
        column = rows[:, index := table.names.index(name)]
        if relation == "=":
            holds &= column == table.categories[index].index(value)
        else:
            holds &= (column > float(value)) == (relation == ">")
            holds &= column > float(low or "-inf")
    return holds


def _anchors_table(name, table, count=50):
    rows, others = table.held_out[:count], table.held_out[count:]
    predicted, truth = table.model.predict(rows), table.model.predict(others)
    peer = AnchorTabularExplainer(list("0123456789"), table.names, table.background, table.categories)

    def quality(masks, rules):
        precision = np.mean(
            [(truth[mask] == one).mean() for mask, one in zip(masks, predicted, strict=True) if mask.any()]
        )
        return (
            f"precision {precision:.3f}, coverage {np.mean(masks):.3f}, length "
            f"{np.mean(list(map(len, rules))):.1f}"
        )

    def held_out(ours, theirs):
        mine = quality([one.holds(others) for one in ours], [one.conditions for one in ours])
        found, proven = np.mean([(one.found, one.proven) for one in ours], 0)
        peers = quality([peer_rule_holds(conditions, table, others) for conditions in theirs], theirs)
        return f"{mine} ({found:.0%} found, {proven:.0%} proven); peer {peers}"

    def ours():
        masker = xai.TabularMasker(table.background, table.names, table.categories)
        return F.anchors(table.model.predict_proba, rows, masker)

    np.random.seed(0)
    theirs = {"": lambda: [peer.explain_instance(row, table.model.predict).names() for row in rows]}
    work = f"Anchors, {count} rows of {name}, background of {len(table.background):,}"
    race(work, "anchor-exp", theirs, {"function": ours}, held_out, rounds=1)


def anchors_rows(data):
    """Precision and coverage are on held-out rows, and of all rules, found or not."""
    for name, table in [*other_tables(), ("Adult", census(data / "adult.data.gz"))]:
        _anchors_table(name, table, 10 if name == "digits" else 50)  # there, the peer takes seconds a row


def peer_search(predict, parts, size, **options):
    """Return the queries and the length of the peer's rule, on our parts."""
    random, queries = np.random.default_rng(0), []

    @torch.no_grad()
    def classes(masks):
        batches = (
            parts.build(parts.draw(masks[at : at + size], random)) for at in range(0, len(masks), size)
        )
        return torch.cat([torch.as_tensor(predict(batch)) for batch in batches]).argmax(1).cpu().numpy()

    def sample(present, count, compute_labels=True):
        masks = random.random((count, len(parts))) < 0.5
        masks[:, list(present)] = True
        queries.append(count * compute_labels)
        labels = classes(masks) == predicted if compute_labels else []
        return masks.astype(int), masks.astype(int), np.array(labels, int)

    predicted = classes(np.ones((1, len(parts)), bool))
    found = AnchorBaseBeam.anchor_beam(sample, delta=0.1, epsilon=0.15, desired_confidence=0.95, **options)
    return sum(queries), len(found["feature"])


def _anchors_queries(work, predict, samples, masker, size, **options):
    def effort(ours, theirs):
        mine, peers = np.mean([(a.queries, len(a.parts), a.proven) for a in ours], 0), np.mean(theirs, 0)
        queries = f"{mine[0]:.0f} queries against {peers[0]:.0f} ({peers[0] / mine[0]:.1f}x fewer)"
        return f"{queries}; length {mine[1]:.1f} against {peers[1]:.1f}; {mine[2]:.0%} proven"

    theirs = {"": lambda: [peer_search(predict, parts, size, **options) for parts in masker.split(samples)]}
    ours = {
        f"function, proving {threshold}": lambda own=threshold: F.anchors(
            predict, samples, masker, threshold=own
        )
        for threshold in (0.9, 0.95)
    }
    race(f"Anchors, {work}", "anchor-exp's search, proving 0.9", theirs, ours, effort, rounds=1)


def anchors_queries(data):
    """The peer has the options that its own explainers give it. Asked for 0.95, it proves 0.05 less."""
    (model, texts), unknown = reviews(data), xai.TextMasker(fill="unknown")
    options = {"batch_size": 10, "stop_on_first": True}
    _anchors_queries("40 film reviews, TF-IDF", model.predict_proba, texts, unknown, 1000, **options)
    net, title, inputs, _ = workload(data, "ResNet-18", 10)
    _anchors_queries(
        f"{title} in 16 parts", net, inputs, xai.ImageMasker("grid", count=16), 4, batch_size=100
    )
