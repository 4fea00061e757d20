"""Graph replay without a GPU: a tape of kernels on fixed memory stands in for a CUDA graph."""

import pytest
import torch
from by_hand import adapt, stream, tiny_net
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from acclimate.engine import graphs
from acclimate.errors import OptionError
from acclimate.methods import create_method, list_methods

STATIC = [name for name in list_methods() if create_method(name).static]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        results = kernel(*args, **(kwargs or {}))
        if not kernel.is_view and torch.Tag.inplace_view not in kernel.tags:
            self.kernels.append(
                tree_map_only(torch.Tensor, torch.detach, (kernel, args, kwargs or {}, results))
            )
        return results

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for kernel, args, kwargs, results in self.kernels:
            for old, new in zip(tree_leaves(results), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if old is not None and old is not new:
                    old.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    made = []

    def record(run, rewind, device):
        with Tape() as tape:
            run()
        rewind()  # a real capture runs nothing
        made.append(tape)
        return tape.replay

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(graphs, "check", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that methods take the GPU's branches
    return made


def assert_same_answers(net, method, batches, **options):
    replayed, plain = (adapt(net, method, cuda_graphs=graphs, **options) for graphs in (True, False))
    torch.testing.assert_close([replayed(x) for x in batches], [plain(x) for x in batches], equal_nan=True)
    assert replayed.status == plain.status


@pytest.mark.parametrize("method", STATIC)
def test_a_static_method_replays_to_the_same_answers(tapes, method):
    assert_same_answers(tiny_net(), method, stream(6), **{"period": 3} if method == "rdumb" else {})
    assert [tape.replays for tape in tapes] == [6]


def test_batches_of_other_shapes_and_bad_images_are_served_between_replays(tapes):
    batches = [batch[:size] for batch, size in zip(stream(7), (16, 8, 4, 16, 16, 8, 4), strict=True)]
    batches[3][2] = torch.nan
    assert_same_answers(tiny_net(), "tent", batches, lr=0.05)
    assert [tape.replays for tape in tapes] == [2, 2]


def test_further_outputs_outlive_the_next_replay(tapes):
    class WithFeatures(nn.Sequential):
        def forward(self, images):
            *body, head = self
            features = nn.Sequential(*body)(images)
            return {"logits": head(features), "features": features}

    assert_same_answers(WithFeatures(*tiny_net()), "tent", stream(3))


@pytest.mark.parametrize(("method", "cause"), [("auto", "makes choices"), ("tent", "need a CUDA device")])
def test_graphs_are_refused_where_they_cannot_work(method, cause):
    with pytest.raises(OptionError, match=cause):
        adapt(tiny_net(), method, cuda_graphs=True)
