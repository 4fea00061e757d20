"""Keeping bad values out of the state."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

#: Far above raw 16-bit pixels. Beyond it, one image wipes out the statistics of its whole batch.
MAX_INPUT_MAGNITUDE = 1e6

#: The result of a change to a method, and whether it and the method's state are finite.
Checked = tuple[Tensor | None, Tensor]


def usable_images(images: Tensor) -> Tensor:
    """True for each image that holds no NaN, infinite or absurd value."""
    if not images.is_floating_point():
        return images.new_ones(len(images), dtype=torch.bool)
    pixels = tuple(range(1, images.ndim))
    return torch.maximum(images.amax(pixels), -images.amin(pixels)).float() <= MAX_INPUT_MAGNITUDE


def screen(images: Tensor) -> tuple[Tensor, int, bool]:
    """Which images are usable, how many, and whether those are featureless. It waits once if all are."""
    usable = usable_images(images)
    if not len(images):
        return usable, 0, True
    count, featureless = torch.stack([usable.sum(), _featureless(images)]).tolist()
    return usable, count, bool(_featureless(images[usable]) if 0 < count < len(images) else featureless)


def _featureless(images: Tensor) -> Tensor:
    """Whether the frames are all blank or all the same, as from a covered or stuck camera.

    Their variance can be zero, and a step taken under such statistics can ruin a model for good.
    """
    images = images if images.is_floating_point() else images.float()  # uint16 has no amax
    featureless = images.new_zeros((), dtype=torch.bool)
    if len(images) > 1:
        featureless |= _constant(images, (0,))
    if images[0, 0].numel() > 1:
        featureless |= _constant(images, tuple(range(2, images.ndim)))
    return featureless


def _constant(images: Tensor, axes: tuple[int, ...]) -> Tensor:
    return (images.amax(axes) == images.amin(axes)).all()


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """One value to wait for, for any number of tensors."""
    sums = [tensor.detach().sum() for tensor in tensors if tensor.is_floating_point()] or [torch.zeros(())]
    return torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all()


def checked(method: nn.Module, result: Tensor | None) -> Checked:
    return result, all_finite([*([] if result is None else [result]), *state_of(method).values()])


def state_of(method: nn.Module) -> dict[str, Tensor]:
    return method.state_dict()


class Snapshot:
    """A method's state before a step. Its memory is reused from step to step."""

    def __init__(self, method: nn.Module) -> None:
        self._method = method
        self._saved = [torch.empty_like(tensor) for tensor in state_of(method).values()]

    def take(self) -> None:
        for saved, tensor in zip(self._saved, state_of(self._method).values(), strict=True):
            saved.copy_(tensor)

    def restore(self) -> None:
        for saved, tensor in zip(self._saved, state_of(self._method).values(), strict=True):
            tensor.copy_(saved)
