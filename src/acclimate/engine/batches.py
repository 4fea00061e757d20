"""Reading the batches of a user's loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from acclimate.engine.guards import usable_images
from acclimate.engine.outputs import Call
from acclimate.errors import AcclimateError, OptionError

_ONE_SHOT = "The loader can be read only once, and this needs several passes; pass a DataLoader or a list."


class Batches:
    def __init__(self, loader: Iterable[Any], epochs: int) -> None:
        if not isinstance(epochs, int) or epochs < 1:
            raise OptionError(f"epochs={epochs!r} is not a whole number from 1 up; try 5.")
        if isinstance(loader, Tensor):
            raise AcclimateError("Expected batches, got one tensor; pass images.split(64).")
        if epochs > 1 and isinstance(loader, Iterator):
            raise AcclimateError(_ONE_SHOT)
        self._loader = loader

    def usable(self, on_rejected: Callable[[int], None] = lambda count: None) -> Iterator[Call]:
        """One pass, without labels, bad images or empty batches."""
        for batch in self._loader:
            if isinstance(batch, Mapping):
                batch = Call.of((), dict(batch)).images
            call = Call.of((batch[0] if isinstance(batch, tuple | list) else batch,), {})
            usable = usable_images(call.images)
            count = int(usable.sum())
            on_rejected(len(usable) - count)
            if count:
                yield call if count == len(usable) else call.select(usable)

    def again(self) -> Iterator[Call]:
        """An extra pass, which starts only if it is read."""
        if isinstance(self._loader, Iterator):
            raise AcclimateError(_ONE_SHOT)
        yield from self.usable()
