"""State files: safetensors holding what changed, and a header that says what it belongs to."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from acclimate.engine.profile import Profile
from acclimate.engine.status import Counts
from acclimate.errors import AcclimateError
from acclimate.files import atomic_path

FORMAT_VERSION = 1
_KEY = "acclimate.state"


class Header(pydantic.BaseModel):
    version: int = FORMAT_VERSION
    method: str
    settings: dict[str, Any]
    fingerprint: str
    seed: int
    counts: Counts
    profile: Profile | None


def fingerprint(net: nn.Module) -> str:
    """A digest of the weights, the same on every device and in every layout."""
    digest = hashlib.sha256()
    for name, tensor in sorted(net.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], header: Header, tensors: dict[str, Tensor]) -> None:
    if Path(path).is_file():
        with Path(path).open("rb") as file:
            start = file.read(64)  # safetensors puts the metadata first
        if start and _KEY.encode() not in start:
            raise AcclimateError(f"{path} exists and is not a state file; save under another name.")
    with atomic_path(path) as partial:
        packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        partial.write_bytes(safetensors.torch.save(packed, {_KEY: header.model_dump_json()}))


def read(path: str | os.PathLike[str], expected: Header) -> tuple[Header, dict[str, Tensor]]:
    """Open a state file, refusing one that belongs to another model, method or settings."""
    if not Path(path).is_file():
        raise AcclimateError(f"There is no state file at {path}; check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[_KEY])
            if fields["version"] > FORMAT_VERSION:
                raise AcclimateError(f"{path} has the newer format {fields['version']}; upgrade acclimate.")
            header = Header.model_validate(fields)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError, pydantic.ValidationError):
        raise AcclimateError(
            f"{path} is cut short or is not a state file; use one that `save` wrote."
        ) from None
    if header.method != expected.method:
        raise AcclimateError(f"{path} was saved by {header.method}, not {expected.method}; use that method.")
    if header.fingerprint != expected.fingerprint:
        raise AcclimateError(f"{path} was saved from another model; load it with the same source weights.")
    if header.settings != expected.settings:
        changed = [
            k
            for k in header.settings | expected.settings
            if header.settings.get(k) != expected.settings.get(k)
        ]
        saved = ", ".join(f"{option}={header.settings.get(option)!r}" for option in changed)
        raise AcclimateError(f"{path} was saved with {saved or 'other options'}; pass the same options.")
    return header, tensors
