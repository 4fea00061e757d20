"""Finding the images in a call and the logits in its result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from acclimate.errors import AcclimateError


@dataclass(frozen=True)
class Call:
    """A model's arguments, with the images picked out."""

    images: Tensor
    keyword: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        kwargs = {key: value for key, value in kwargs.items() if key != "labels"}
        if args:
            keyword, images = None, args[0]
        else:
            keyword = max(kwargs, key=lambda key: getattr(kwargs[key], "ndim", -1), default=None)
            images = kwargs.pop(keyword) if keyword else None
        if not isinstance(images, Tensor) or images.ndim < 2:
            given = f"shape {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise AcclimateError(f"Expected a batch of images, got {given}; pass an N×C×H×W tensor.")
        return cls(images.detach(), keyword, args[1:], kwargs)

    def select(self, rows: Tensor | slice) -> "Call":
        """The call for some of the images, with any other per-image arguments cut to match."""
        args, kwargs = pytree.tree_map(
            lambda value: value[rows] if _has_rows(value, len(self.images)) else value, (self.args, self.kwargs)
        )
        return Call(self.images[rows], self.keyword, args, kwargs)

    def blank(self) -> "Call":
        """The call for one black image, which shows the form of the output."""
        return replace(self.select(slice(1)), images=self.images.new_zeros(1, *self.images.shape[1:]))

    def to(self, device: torch.device) -> "Call":
        """Onto `device`, as tensors that autograd accepts even if made under `inference_mode`."""
        images, args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: t.to(device, copy=t.is_inference()), (self.images, self.args, self.kwargs)
        )
        return Call(images, self.keyword, args, kwargs)

    def run(self, module: nn.Module, images: Tensor) -> Any:
        others = [*self.args, *self.kwargs.values()]
        if len(images) != len(self.images) and any(_has_rows(value, len(self.images)) for value in others):
            raise AcclimateError(
                "This method runs the model on batches of its own, so the model cannot take other "
                "per-image inputs; use tent or bot."
            )
        if self.keyword is None:
            return module(images, *self.args, **self.kwargs)
        return module(**{self.keyword: images}, **self.kwargs)


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == count


def logits_of(output: Any) -> Tensor:
    """The logits in a tensor, a tuple, a dictionary or a Hugging Face output."""
    if isinstance(output, Tensor):
        return output
    if isinstance(getattr(output, "logits", None), Tensor):
        return output.logits
    if isinstance(output, Mapping):
        for key in ("logits", "out", *(output if len(output) == 1 else ())):
            if key in output:
                return logits_of(output[key])
    if isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    raise AcclimateError(
        f"Found no logits in the model's output ({type(output).__name__}); "
        "return them alone, first in a tuple, or under the name 'logits'."
    )


def with_logits(output: Any, logits: Tensor) -> Any:
    """`output` with other logits."""
    old = logits_of(output)
    if pytree.tree_is_leaf(output) and output is not old:
        output.logits = logits
        return output
    return pytree.tree_map(lambda value: logits if value is old else value, output)


def map_tensors(function: Any, output: Any) -> Any:
    """`output` with `function` applied to each tensor that can be reached."""
    if pytree.tree_is_leaf(output):
        return with_logits(output, function(logits_of(output)))
    return pytree.tree_map_only(Tensor, function, output)


def spread_rows(output: Any, accepted: Tensor) -> Any:
    """Put each row where its image was in the batch, with NaN for rejected images."""
    computed, count = len(logits_of(output)), int(accepted.sum())

    def spread(rows: Tensor) -> Tensor:
        if not _has_rows(rows, computed):
            return rows
        full = rows.new_full((len(accepted), *rows.shape[1:]), torch.nan if rows.is_floating_point() else 0)
        full[accepted.to(rows.device)] = rows[:count]
        return full

    return map_tensors(spread, output)
