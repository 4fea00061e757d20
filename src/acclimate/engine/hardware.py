"""Choosing the device and the precision."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import nn

from acclimate.errors import OptionError

Precision = Literal["auto", "fp32", "bf16"]


def choose_device(net: nn.Module, device: str | torch.device | None) -> torch.device:
    if device is None:
        return next(itertools.chain(net.parameters(), net.buffers()), torch.empty(0)).device
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise OptionError(f"Cannot use device {str(device)!r} ({cause}); try 'cpu'.") from None


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: Precision, device: torch.device, *, exact: bool = False) -> bool:
    if precision not in get_args(Precision):
        raise OptionError(f"Unknown precision {precision!r}; use 'auto', 'fp32' or 'bf16'.")
    return precision == "bf16" or (precision == "auto" and not exact and has_native_bfloat16(device))


@contextmanager
def neutral_modes(device: torch.device) -> Iterator[None]:
    """Undo the caller's `inference_mode`, `no_grad` and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield
