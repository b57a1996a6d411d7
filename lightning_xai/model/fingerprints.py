"""Cheap fingerprints, by which weights and samples are known again."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.model.compat import persistent_buffers
from lightning_xai.records.columns import hash_text, scramble

_OF_A_TENSOR, _OF_A_SAMPLE = 1024, 4096  # values that are looked at


def weights_fingerprint(model: nn.Module) -> str:
    """Return a hash of values from all over each tensor, the same on any device; empty if there is none."""
    parts: dict[torch.device, list[Tensor]] = {}
    with torch.no_grad():
        for tensor in (*model.parameters(), *persistent_buffers(model)):
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if plain and not (tensor.is_meta or tensor.is_quantized):
                flat = tensor.reshape(-1)
                parts.setdefault(tensor.device, []).append(flat[:: _stride(len(flat), _OF_A_TENSOR)].real)
        values = [torch.cat([one.float() for one in own]).cpu().numpy() for own in parts.values()]
    return (
        hashlib.blake2b(b"".join(one.tobytes() for one in values), digest_size=8).hexdigest()
        if values
        else ""
    )


def _stride(count: int, most: int) -> int:
    return -(-count // most) | 1  # odd, so that it does not keep to one column of an image


def sample_fingerprints(inputs: Any) -> Tensor:
    """Return four numbers per sample. Three survive a flip, and the fourth tells apart most permutations.

    They are NaN for a sample that is neither a tensor nor a text.
    """
    if not isinstance(inputs, Tensor):
        return _of_each(inputs)
    flat = inputs.detach().reshape(len(inputs), -1)
    flat = flat[:, :: _stride(flat.shape[1], _OF_A_SAMPLE)].real.float().nan_to_num(0, 0, 0)
    ramp = _ramp(flat.device)[: flat.shape[1]]
    return torch.stack([flat.sum(1), flat.abs().sum(1), flat.square().sum(1).sqrt(), (flat * ramp).sum(1)], 1)


def _of_each(samples: Sequence[Any]) -> Tensor:
    rows = torch.full((len(samples), 4), torch.nan)
    for row, one in zip(rows, samples, strict=True):
        if isinstance(one, Tensor):
            row[:] = sample_fingerprints(one[None])[0]
        elif isinstance(one, str):
            row[:] = torch.tensor([len(one), len(one.split()), len(set(one)), hash_text(one) % 2**16])
    return rows


@lru_cache(maxsize=4)
def _ramp(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy((scramble(np.arange(_OF_A_SAMPLE)) / 2.0**63 - 1).astype(np.float32)).to(
            device
        )


def sample_hashes(inputs: Any) -> Tensor:
    """Hash all of each tensor or text, on its device. Zeros add nothing, so zero padding does not matter."""
    if not isinstance(inputs, Tensor):
        keys = [
            hash_text(one or "") if not isinstance(one, Tensor) else int(sample_hashes(one[None])) % 2**64
            for one in inputs
        ]
        return torch.from_numpy(np.array(keys, np.uint64).view(np.int64))
    bits = inputs.detach().reshape(len(inputs), -1).float().contiguous().view(torch.int32)
    mixed = (bits ^ (bits >> 16)).long()
    return mixed.mul_(_multipliers(mixed.shape[1], mixed.device)).sum(1)


@lru_cache(maxsize=2)
def _multipliers(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy((scramble(np.arange(count)) | np.uint64(1)).view(np.int64)).to(device)
