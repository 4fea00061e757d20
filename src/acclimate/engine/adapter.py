"""The object that `adapt` returns."""

import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import pydantic_core
import torch
from torch import Tensor, nn

from acclimate.engine import freezing, state_files
from acclimate.engine.batches import Batches
from acclimate.engine.copies import private_copy, sharing_copy
from acclimate.engine.guards import all_finite, state_of, usable_images
from acclimate.engine.hardware import Precision, choose_device, neutral_modes, uses_bfloat16
from acclimate.engine.network import Network, Runtime
from acclimate.engine.outputs import Call, map_tensors, spread_rows
from acclimate.engine.profile import Profile, probe
from acclimate.engine.session import Session
from acclimate.engine.status import Counts, Status
from acclimate.errors import AcclimateError, OptionError
from acclimate.parts.learner import Learner
from acclimate.parts.pixels import PixelScale
from acclimate.parts.randomness import Random
from acclimate.protocol import Method

# Per thread and per task, so that one request's pause does not reach another's.
_paused: ContextVar[frozenset[int]] = ContextVar("acclimate_paused", default=frozenset())


class Adapter(nn.Module):
    """A classifier that learns from the images it is called on."""

    def __init__(
        self,
        net: nn.Module,
        method: Method,
        *,
        precision: Precision,
        device: str | torch.device | None,
        seed: int,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        learn_every: int,
    ) -> None:
        super().__init__()
        if not isinstance(learn_every, int) or learn_every < 1:
            raise OptionError(f"learn_every={learn_every!r} is not a whole number from 1 up; try 1.")
        if not isinstance(seed, int):
            raise OptionError(f"seed={seed!r} is not a whole number; try 0.")
        with torch.inference_mode(False):
            source = private_copy(net)
            device = choose_device(source, device)
            self._runtime = Runtime(
                source=source,
                device=device,
                bfloat16=uses_bfloat16(precision, device, exact=method.exact),
                exact=method.exact,
                pixels=PixelScale.of(source, mean, std),
                random=Random(device, seed),
            )
            method.check(Network(self._runtime))
        # Not a child module: `train`, `half` and `load_state_dict` must not reach it.
        self._new_method: Callable[[], Method] = functools.partial(copy.deepcopy, method)
        self._name = method.label
        self._options = method.options
        self._seed = seed
        self._learn_every = learn_every
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._counts = Counts()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Predict, and learn unless paused. Takes and returns what the wrapped model does."""
        with self._exclusive():
            call = Call.of(args, kwargs)
            learning = id(self) not in _paused.get()
            usable = usable_images(call.images)
            count = int(usable.sum())
            whole = 0 < count == len(usable)
            if count:
                output = self._answer(call if whole else call.select(usable), learning)
            else:
                output = self._source_output(call.blank())
            self._count_rejected(len(usable) - count)
            return self._deliver(output if whole else spread_rows(output, usable), call.images)

    @contextmanager
    def paused(self) -> Iterator[Self]:
        """Within the block, this thread's calls predict without learning and without using order."""
        token = _paused.set(_paused.get() | {id(self)})
        try:
            yield self
        finally:
            _paused.reset(token)

    def fit(self, loader: Iterable[Any], epochs: int = 1) -> Self:
        """Make several passes over unlabelled batches: tensors, or tuples that begin with one."""
        batches = Batches(loader, epochs)
        if id(self) in _paused.get():
            raise AcclimateError("fit was called on a paused model; call it outside `paused()`.")
        with self._exclusive():
            for epoch in range(epochs):
                session = None
                for call in batches.usable(self._count_rejected):
                    if session is None:
                        session = self._session_for(call)
                        survey = map(session.begin, batches.again())
                        self._attempt(session, functools.partial(session.method.begin_pass, survey, epoch, epochs))
                    self._attempt(session, functools.partial(session.method.fit_step, session.begin(call)))
                    self._count_batch(len(call.images))
                if session is None:
                    raise AcclimateError("The loader gave no usable images; check that it is not empty.")
        return self

    def features(self, *args: Any, **kwargs: Any) -> Tensor:
        """The input of the final classifier in the model that `freeze` would return, one row per image."""
        with self._exclusive(), torch.no_grad():
            call = Call.of(args, kwargs)
            session = self._session or self._start(self._probe(call))
            network, statistics = session.method.frozen()
            images = session.begin(call)
            stored = () if statistics is None else (statistics.stored,)
            return network.with_features(images, *stored)[1].to(call.images.device)

    def freeze(self) -> nn.Module:
        """The adapted model as a module of the source's own class, whose outputs do not depend on the batch."""
        with self._exclusive():
            if self._session is None:
                return copy.deepcopy(self._runtime.source)
            return freezing.freeze(self._runtime.source, *self._session.method.frozen())

    def reset(self) -> None:
        """Forget everything."""
        with self._lock:
            self._session, self._counts, self._runtime.random.seed = None, Counts(), self._seed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that has changed, atomically."""
        with self._exclusive():
            state_files.write(path, self._header(), state_of(self._session.method) if self._session else {})

    def load(self, path: str | os.PathLike[str]) -> None:
        """Carry on from a saved state. If the file is refused, nothing changes."""
        with self._exclusive():
            header, tensors = state_files.read(path, self._header())
            session = self._start(header.profile) if header.profile else None
            state = state_of(session.method) if session else {}
            shapes = [{name: tensor.shape for name, tensor in group.items()} for group in (state, tensors)]
            if shapes[0] != shapes[1] or not all_finite(tensors.values()):
                raise AcclimateError(f"{path} is damaged or does not fit this method; use another state file.")
            for name, tensor in state.items():
                tensor.copy_(tensors[name])
            self._session, self._counts, self._runtime.random.seed = session, header.counts, header.seed

    @property
    def settings(self) -> dict[str, Any]:
        """The method's options, as JSON values. Data given as an option appears as its type's name."""
        return pydantic_core.to_jsonable_python(self._options, fallback=lambda value: type(value).__name__)

    @property
    def status(self) -> Status:
        with self._exclusive(), torch.no_grad():
            counts = self._counts
            method = self._session.method if self._session else None
            learners = [m for m in method.modules() if isinstance(m, Learner)] if method else []
            updates = max((int(learner.updates) for learner in learners), default=0)
            status = Status(self._name, counts.images_seen, counts.images_rejected, updates, counts.rollbacks)
            status = replace(status, **method.report()) if method else status
            return replace(status, alarms=counts.alarms() + status.alarms)

    def extra_repr(self) -> str:
        return f"{type(self._runtime.source).__name__}, method={self._name!r}"

    def __getattr__(self, name: str) -> Any:
        """Descriptions such as `config` and `num_classes` read as on the wrapped model."""
        runtime = vars(self).get("_runtime")
        value = vars(runtime.source).get(name) if runtime and not name.startswith("_") else None
        return super().__getattr__(name) if value is None or callable(value) else value

    def __getstate__(self) -> Mapping[str, Any]:
        raise AcclimateError("An adapter cannot be pickled or copied; use `save` and `load`, or `freeze`.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(torch.empty(0, device=self._runtime.device)).device != self._runtime.device:
            raise AcclimateError("An adapter cannot move between devices; pass device= to `adapt`.")
        return self

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock, neutral_modes(self._runtime.device):
            yield

    def _answer(self, call: Call, learning: bool) -> Any:
        session = self._session_for(call) if learning else self._session or self._start(self._probe(call))
        images = session.begin(call)
        logits = None
        if learning and self._counts.batches % self._learn_every == 0:
            logits = self._attempt(session, lambda: session.method.step(images))
        if logits is None:
            self._runtime.random.restart(self._counts.batches)
            logits = session.predict(images)
        if learning:
            self._count_batch(len(images))
        return session.finish(logits)

    def _attempt(self, session: Session, change: Callable[[], Tensor | None]) -> Tensor | None:
        self._runtime.random.restart(self._counts.batches)
        kept, result = session.attempt(change)
        if not kept:
            self._counts.rollbacks += 1
            self._counts.last_rollback = self._counts.images_seen
        return result if kept else None

    def _count_batch(self, images: int) -> None:
        self._counts.batches += 1
        self._counts.images_seen += images

    def _count_rejected(self, images: int) -> None:
        if images and id(self) not in _paused.get():
            self._counts.images_rejected += images
            self._counts.last_rejection = self._counts.images_seen

    def _session_for(self, call: Call) -> Session:
        self._session = self._session or self._start(self._probe(call))
        return self._session

    def _start(self, profile: Profile) -> Session:
        self._runtime.random.restart(0)
        return Session(self._new_method(), self._runtime, profile)

    def _probe(self, call: Call) -> Profile:
        return probe(*self._source_and_input(call))

    @torch.no_grad()
    def _source_output(self, call: Call) -> Any:
        source, call = self._source_and_input(call)
        return call.run(source, call.images)

    def _source_and_input(self, call: Call) -> tuple[nn.Module, Call]:
        device = self._runtime.device
        call = call.to(device)
        images = call.images.float() if call.images.is_floating_point() else call.images
        return sharing_copy(self._runtime.source).to(device, torch.float32), replace(call, images=images)

    def _deliver(self, output: Any, images: Tensor) -> Any:
        dtype = self._output_dtype
        return map_tensors(lambda t: t.detach().to(images.device, dtype if t.is_floating_point() else None), output)

    @functools.cached_property
    def _output_dtype(self) -> torch.dtype:
        dtypes = [p.dtype for p in self._runtime.source.parameters() if p.is_floating_point()]
        return dtypes[-1] if dtypes else torch.float32

    @functools.cached_property
    def _fingerprint(self) -> str:
        return state_files.fingerprint(self._runtime.source)

    def _header(self) -> state_files.Header:
        return state_files.Header(
            method=self._name,
            settings=self.settings,
            fingerprint=self._fingerprint,
            seed=self._runtime.random.seed,
            counts=self._counts,
            profile=self._session.network.profile if self._session else None,
        )
