"""Selecting samples without waiting for the device."""

from torch import Tensor


def known_empty(kept: Tensor | None) -> bool:
    """Whether the selection is known to be empty. Only a CPU can tell without waiting."""
    return kept is not None and kept.is_cpu and not kept.any()


def mean_where(values: Tensor, kept: Tensor) -> Tensor:
    """The mean of the kept rows, and zero if there are none. Shapes stay fixed."""
    return kept.to(values.dtype) @ values / kept.sum().clamp_min(1)
