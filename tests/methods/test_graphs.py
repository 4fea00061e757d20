"""Graph replay. Without a GPU, a tape of kernels on fixed memory stands in for a CUDA graph."""

import functools

import pytest
import tiny
import torch
from by_hand import adapt, group_norm, stream, tiny_net
from tiny import DEVICE
from torch import nn
from torch._dynamo import lookup_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from acclimate.engine import graphs, recording
from acclimate.errors import OptionError
from acclimate.methods import create_method, list_methods

STATIC = [name for name in list_methods() if create_method(name).static]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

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
        for kernel, args, kwargs, results in self.kernels:
            for old, new in zip(tree_leaves(results), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if old is not None and old is not new:
                    old.copy_(new)


def record_on_tape(recorder, run, rewind):
    with Tape() as tape:
        run()
    rewind()  # a real capture runs nothing
    return tape.replay


@pytest.fixture
def replays(monkeypatch):
    """How often each graph has been replayed."""
    counts, record = [], recording.Recorder.record if DEVICE == "cuda" else record_on_tape

    def counted(*args):
        replay, index = record(*args), len(counts)
        counts.append(0)
        return lambda: (counts.__setitem__(index, counts[index] + 1), replay())

    monkeypatch.setattr(recording.Recorder, "record", counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(recording, "supported", lambda _: True)
        monkeypatch.setattr(recording.Recorder, "_has_room", lambda _: True)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that methods take the GPU's branches
    return counts


def assert_same_answers(net, method, batches, **options):
    replayed, plain = (
        adapt(net, method, device=DEVICE, cuda_graphs=each, **options) for each in (True, False)
    )
    got, expected = [replayed(x) for x in batches], [plain(x) for x in batches]
    torch.testing.assert_close(got, expected, equal_nan=True)
    torch.testing.assert_close(tiny.state(replayed), tiny.state(plain))
    assert replayed.status == plain.status
    return replayed


@pytest.mark.parametrize("method", STATIC)
def test_a_static_method_replays_to_the_same_answers(replays, method):
    assert_same_answers(tiny_net(), method, stream(12), **{"period": 3} if method == "rdumb" else {})
    assert sum(replays) >= (4 if method == "auto" else 12 - graphs.PLAIN_RUNS)


@pytest.mark.parametrize("method", ["auto", "bot", "sar", "lame"])
def test_a_compiled_step_gives_the_same_answers(monkeypatch, method):
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return lookup_backend("inductor" if DEVICE == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    batches = tiny.stream(6, 48)
    models = [tiny.adapter(method, compile=DEVICE == "cuda"), tiny.adapter(method)]
    models[0]._runtime.compiling = DEVICE == "cpu"  # nothing is compiled under a tape
    tiny.assert_same(*[tiny.run(model, batches) for model in models], 1e-3)
    passes = 3 if method == "auto" else 2  # the source's, the batch's, and that of the images learnt from
    assert 1 <= len(compiled) <= passes, "each pass is compiled whole"


def test_auto_has_a_graph_for_each_of_its_choices(replays):
    images, labels = tiny.labelled(480)
    shuffled = images[torch.randperm(480, generator=torch.Generator().manual_seed(0))]
    batches = [*shuffled.split(32), *images[labels.argsort(stable=True)].split(32)]
    status = assert_same_answers(tiny.model_for(), "auto", batches).status
    assert len(replays) > 1 and status.updates > graphs.PLAIN_RUNS and status.order_in_use


def test_auto_replays_without_batch_norm_on_faint_images(replays):
    batches = [batch * torch.tensor([1, 0.2]).repeat(8).view(-1, 1, 1, 1) for batch in stream(12)]
    assert tiny.state(assert_same_answers(tiny_net(norm=group_norm), "auto", batches))["contrast.sums"][0] > 8
    assert sum(replays) >= 4


def test_other_shapes_bad_images_and_paused_calls_are_served_between_replays(replays):
    batches = [batch[:size] for batch, size in zip(stream(12), (16, 8, 16, 8, 4, 16) * 2, strict=True)]
    batches[6][2] = torch.nan
    model = assert_same_answers(tiny_net(), "tent", batches, lr=0.05)
    with model.paused():
        expected = model(batches[0])
    torch.testing.assert_close(model(batches[0]), expected)
    assert replays == [4, 2]


def test_further_outputs_outlive_the_next_replay(replays):
    class WithFeatures(nn.Sequential):
        def forward(self, images):
            *body, head = self
            features = nn.Sequential(*body)(images)
            return {"logits": head(features), "features": features}

    assert_same_answers(WithFeatures(*tiny_net()), "tent", stream(5))
    assert replays == [3]


def test_a_replay_that_is_not_finite_is_rolled_back(replays):
    class Brittle(nn.Module):
        def forward(self, images):
            return images * (50 - images.amax()).sqrt()

    batches = stream(6)
    batches[4][0, 0, 0, 0] = 99
    model = assert_same_answers(nn.Sequential(Brittle(), *tiny_net()), "tent", batches)
    assert replays == [4] and model.status.rollbacks == 1


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * 2 if x.mean() > 0 else x,
        lambda x: x - x[x > 0].mean(),
        lambda x: x * torch.tensor([1.0, 2.0, 3.0], device=x.device).view(3, 1, 1),
    ],
    ids=["branches on a value", "selects by value", "makes a tensor on the host"],
)
def test_a_model_that_needs_the_host_runs_without_a_graph(replays, work):
    class Awkward(nn.Module):
        def forward(self, images):
            return work(images)

    assert_same_answers(nn.Sequential(Awkward(), *tiny_net()), "tent", stream(5))
    assert not replays


def test_a_model_with_hooks_is_refused():
    net = tiny_net()
    net.fc.register_forward_hook(lambda *_: None)
    with pytest.raises(OptionError, match="has hooks"):
        adapt(net, "tent", cuda_graphs=True)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("cotta", {"cuda_graphs": True}, "cannot hold the step"),
        ("tent", {"cuda_graphs": True}, "need a CUDA device"),
        ("tent", {"compile": True}, "need a CUDA device"),
    ],
)
def test_graphs_are_refused_where_they_cannot_work(method, options, cause):
    with pytest.raises(OptionError, match=cause):
        adapt(tiny_net(), method, **options)
