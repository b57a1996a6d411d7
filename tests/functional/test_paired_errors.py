import itertools

import numpy as np
import pytest
from statsmodels.stats.contingency_tables import mcnemar

import lightning_xai as xai
from lightning_xai.functional import paired_errors


@pytest.mark.parametrize("seed", range(12))
def test_equals_statsmodels(seed):
    random = np.random.default_rng(seed)
    a, b = random.random((2, 2**seed)) < random.uniform(0.5, 0.7, (2, 1))
    table = [[sum(a & b), sum(a & ~b)], [sum(~a & b), sum(~a & ~b)]]
    ours = paired_errors(a, b)
    assert list(ours.counts) == [*table[0], *table[1]]
    assert ours.p_value == pytest.approx(mcnemar(table, exact=True).pvalue)
    assert paired_errors(a, b, groups=np.arange(len(a))).p_value == ours.p_value


@pytest.mark.parametrize("seed", range(8))
def test_by_group_it_is_exact_over_all_swaps(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(9, size=120)
    a, b = random.random((2, 120)) < [[0.75], [0.6]]
    leads = np.bincount(groups, a.astype(int) - b)
    totals = np.array(list(itertools.product([1, -1], repeat=len(leads)))) @ leads
    assert paired_errors(a, b, groups=groups).p_value == pytest.approx(
        np.mean(abs(totals) >= abs(leads.sum()))
    )


def test_samples_are_paired_by_id():
    table = paired_errors([1, 1, 0, 0], [0, 1, 0, 1], ids_a=list("wxyz"), ids_b=list("zyxw"))
    assert [table.ids(cell) for cell in ("both_right", "only_a", "only_b", "both_wrong")] == [
        ["w"],
        ["x"],
        ["y"],
        ["z"],
    ]


@pytest.mark.parametrize("ids_b", [[1, 2, 4], [1, 2, 2], [1, 2, 3, 4], [1, 2]])
def test_other_samples_are_an_error(ids_b):
    with pytest.raises(xai.SampleMismatch):
        paired_errors([1, 1, 0], [1] * len(ids_b), ids_a=[1, 2, 3], ids_b=ids_b)


def test_predictions_in_place_of_flags_are_an_error():
    with pytest.raises(ValueError, match="predictions == labels"):
        paired_errors([0, 2], [1, 1])
