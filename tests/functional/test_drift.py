import math

import numpy as np
import pytest
import torch
from scipy import ndimage, spatial, stats

from lightning_xai.functional import drift, region_share


@pytest.mark.parametrize("seed", range(5))
def test_measures_equal_scipy(seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 1, 6, 10))
    moved = drift(a, b * 1e-30)
    assert moved.distance.item() == pytest.approx(spatial.distance.cosine(a.ravel(), b.ravel()))
    assert moved.rank_correlation.item() == pytest.approx(stats.spearmanr(a.ravel(), b.ravel()).statistic)
    highest = [set(np.argsort(side.ravel())[-6:]) for side in (a, b)]
    assert moved.top_k_overlap.item() == pytest.approx(len(highest[0] & highest[1]) / 6)
    centres = [ndimage.center_of_mass(abs(side[0])) for side in (a, b)]
    assert moved.centre_shift.item() == pytest.approx(math.dist(*centres) / math.hypot(6, 10))


def test_a_map_with_ties_has_not_moved_from_itself():
    sparse = torch.zeros(1, 8, 8)
    sparse[0, 0, :2] = 1
    assert [measure.item() for measure in vars(drift(sparse, 3 * sparse)).values()] == pytest.approx(
        [0, 1, 1, 0]
    )


def test_an_empty_map_has_no_drift_and_no_share():
    empty, full = torch.zeros(1, 4, 4), torch.rand(1, 4, 4)
    assert all(measure.isnan().all() for measure in vars(drift(full, empty)).values())
    assert region_share(empty, (0, 0, 2, 2)).isnan().all()


def test_a_coarse_cell_counts_by_its_part_inside():
    maps = torch.tensor([[[3.0, 0], [0, -1]]])
    assert region_share(maps, (0, 0, 5, 2), size=(10, 10)).item() == pytest.approx(0.75 * 0.4)
    assert region_share(torch.ones(1, 3, 3), (0, 0, 5, 2), size=(10, 7)).item() == pytest.approx(10 / 70)


def test_a_mask_per_sample():
    masks = torch.tensor([[[[255, 0]]], [[[0, 255]]]], dtype=torch.uint8)
    assert region_share(torch.tensor([[[1.0, 3]], [[1.0, 3]]]), masks).tolist() == [0.25, 0.75]
