"""numpy arrays to torch tensors, for every adapter that is built on torch."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from turnpack import Batch
from turnpack_adapters._extras import needs

with needs("turnpack[torch]"):
    import torch

Device: TypeAlias = torch.device | str | int | None

_USUAL_TYPES = {"int32": np.int64, "float64": np.float32}


def as_batch(batch: Mapping[str, ArrayLike]) -> Batch:
    """A DataLoader without a `collate_fn` has made tensors of the arrays; this views them as arrays again."""
    return {name: np.asarray(array) for name, array in batch.items()}


def tensor(array: ArrayLike, device: Device, dtype: Any = None) -> torch.Tensor:
    """A contiguous copy on `device`. A copy to CUDA starts from pinned memory and does not block."""
    host = torch.from_numpy(np.array(array, dtype, order="C"))
    if device is not None and torch.device(device).type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def tensors(arrays: Batch, device: Device) -> dict[str, torch.Tensor]:
    """As `tensor`, in torch's usual types: it indexes by int64, and some devices have no float64."""
    return {name: tensor(array, device, _USUAL_TYPES.get(array.dtype.name)) for name, array in arrays.items()}
