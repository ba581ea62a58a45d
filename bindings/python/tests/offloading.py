"""Models and fixtures for the tests of `offload`."""

import re
import weakref

import pytest
import torch
from pinpool._offload import arrangement, guards, homes, link, streamer
from pinpool.torch import offload
from torch import nn

WIDTH = 64
LAYER = 2 * 4 * (WIDTH * WIDTH + WIDTH)


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, count=8, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(count))

    def forward(self, x, order=None):
        for index in order or range(len(self.layers)):
            x = self.layers[index](x)
        return x


class Awkward(Stack):
    """It does with its weights all that a model might."""

    def __init__(self):
        super().__init__(4)
        self.table, self.head = nn.Embedding(50, WIDTH, max_norm=3), nn.Linear(WIDTH, 50)
        self.head.weight = self.table.weight
        self.layers[3].up.weight = nn.Parameter(self.layers[0].up.weight.data.T)
        self.scale, self.rows = nn.Parameter(torch.rand(())), nn.ParameterList(list(torch.rand(3, WIDTH)))
        self.norm, self.encoder = (
            nn.BatchNorm1d(WIDTH),
            nn.TransformerEncoderLayer(WIDTH, 2, 8, 0, batch_first=True),
        )
        self.recurrent, self.drifting = nn.LSTM(WIDTH, WIDTH), Drifting(WIDTH, WIDTH)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.register_buffer("calls", torch.zeros(()))
        self.encoder.eval()

    def forward(self, x):
        self.calls = self.calls + 1
        early, kept = self.layers[2].up.weight.T[:, :WIDTH], self.drifting(x)
        x = super().forward(x + self.table(torch.arange(len(x), device=self.head.weight.device)))
        x = self.encoder(self.norm(x @ early)[None])[0] * self.scale.exp() + sum(self.rows) + kept[0]
        self.recurrent.flatten_parameters()
        self.scale.data.mul_(0.5)
        return self.head(self.normed(self.recurrent(x)[0])) * self.calls


class Drifting(nn.Linear):
    def forward(self, x):
        self.weight.data.add_(1)
        return self.weight[1:]


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda _, x, scale: x * scale)
    backward = staticmethod(lambda _, slope: (slope, slope[0]))


class Binary(nn.Linear):
    def forward(self, x):
        full, self.weight.data = self.weight.data, self.weight.data.sign()
        x, self.weight.data = super().forward(x), full
        self.bias.data = self.bias.data / 2
        return x


def twins(make, device):
    """A model on the host, and its equal on the device."""
    models = [(torch.manual_seed(0), make())[1] for _ in range(2)]
    return models[0], models[1].to(device), torch.rand(5, WIDTH, device=device)


def least(model, device):
    with pytest.raises(ValueError, match="at least") as raised:
        offload(model, device, 0)
    return int(re.search(r"\d+", str(raised.value))[0])


def housing_of(handle):
    """Unlike `stats`, it shows things as they are, and settles nothing first."""
    return handle._arrangement.streamer().housing


def assert_same_state(model, resident):
    ours, theirs = model.state_dict(), resident.state_dict()
    assert list(ours) == list(theirs) and {type(tensor) for tensor in ours.values()} == {torch.Tensor}
    assert [name for name in ours if not torch.equal(ours[name].cpu(), theirs[name].cpu())] == []


BUDGETS = pytest.mark.parametrize(
    "budget", [least, lambda *_: None, lambda *_: "1GiB"], ids=["least", "usual", "all"]
)


class LateLink(link.Link):
    """A link for the host whose uploads land only when something waits for them, and are noise until then.

    With `reads_early`, they have the bytes from when they were queued. An event is a stream and a position.
    """

    reads_early, faults = False, []

    class Stream(link.HostStream):
        def __init__(self):
            self.queued, self.landed, self.has_waited = [], 0, False

        def record_event(self):
            return self, len(self.queued)

        def wait_event(self, event):
            other, position = event
            self.has_waited = True
            while other.landed < position:
                other.queued[other.landed]()
                other.queued[other.landed], other.landed = None, other.landed + 1

    def __init__(self, device):
        super().__init__(device)
        self.stream, self.compute = self.Stream(), self.Stream()

    def current(self):
        return self.compute

    def upload(self, memory, host):
        assert self.stream.has_waited, "work that is queued may still use this memory"
        self.stream.has_waited, source, target = (
            False,
            host.clone() if self.reads_early else host,
            weakref.ref(memory),
        )
        memory.fill_(0xFF)
        self.stream.queued.append(lambda: target()[-len(source) :].copy_(source))
        stream, end = self.stream.record_event()
        weakref.finalize(
            memory, lambda: stream.landed < end and LateLink.faults.append("freed under its upload")
        )


@pytest.fixture(autouse=True)
def late_link(monkeypatch):
    monkeypatch.setattr(arrangement, "Link", lambda it: (LateLink if it.type == "cpu" else link.Link)(it))
    with torch.no_grad():
        yield
    faults, LateLink.faults, LateLink.reads_early = LateLink.faults, [], False
    assert faults == []


@pytest.fixture
def one_thread(monkeypatch):
    """For programs whose threads never run at once. pytest's own would stop viewed weights from crossing."""
    monkeypatch.setattr(streamer, "_has_other_threads", lambda: False)


def is_streamed(weight):
    return hasattr(guards.storages_of(weight)[0], "_pinpool_home")


def is_mirrored(weight):
    """Whether it is streamed, and is on the device at this moment."""
    return is_streamed(weight) and homes.home(guards.storages_of(weight)[0]) is None


def note_mirrored(modules):
    """From now on, the list is told whether each of these modules finds its weight on the device."""
    seen = []
    for module in modules:
        module.register_forward_pre_hook(
            lambda it, _: seen.append(is_mirrored(it.weight) or not is_streamed(it.weight))
        )
    return seen
