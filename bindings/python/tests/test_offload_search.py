"""A search for any program that can tell an offloaded model from the resident one."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from offloading import (  # noqa: E402
    LateLink,
    Stack,
    assert_same_state,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from offloading import one_thread as one_thread  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from torch import nn  # noqa: E402

COUNT = 5


class Program:
    """Each `do_` method is a step. The same seed gives the same steps on either model."""

    def __init__(self, model, seed, x):
        self.model, self.draw, self.x, self.seen = model, random.Random(seed), x, []
        self.views, self.hooks, self.depth = [], [], 0

    def linear(self):
        return getattr(self.draw.choice(self.model.layers), self.draw.choice(["up", "down"]))

    def target(self):
        """A weight, as one of the ways to reach it."""
        weight = self.linear().weight
        ways = (
            [weight, weight.data, weight.detach().t(), weight[3:9], *self.views[-3:]]
            if self.draw.random() < 0.5
            else None
        )
        return self.draw.choice(ways) if ways else weight

    def call(self):
        order = self.draw.choice([None, None, self.draw.choices(range(COUNT), k=self.draw.randint(1, 7))])
        return self.model(self.x.to(self.linear().weight.dtype), order)

    def do_call(self):
        self.seen.append(self.call())

    def do_call_a_layer(self):
        self.seen.append(self.draw.choice(self.model.layers)(self.x.to(self.linear().weight.dtype)))

    def do_call_on_a_thread(self):
        self.seen.append(THREAD.submit(torch.no_grad()(self.call)).result())

    def do_fail(self):
        hook = self.linear().register_forward_hook(lambda *_: 1 / 0)
        try:
            self.do_call()
        except ZeroDivisionError:
            self.seen.append(self.x)
        hook.remove()

    def do_backward(self):
        for hook in self.hooks:
            hook.is_on = False
        with torch.enable_grad():
            weight = self.linear().weight
            self.seen += filter(
                torch.is_tensor, torch.autograd.grad(self.call().sum(), weight, allow_unused=True)
            )
        for hook in self.hooks:
            hook.is_on = True

    def do_hook(self):
        def hook(*_):
            if hook.is_on:
                step()

        steps = [self.do_write, self.do_read, self.do_view, self.do_export, self.do_rebind, self.do_tie]
        step, hook.is_on = self.draw.choice(steps), True
        module = self.draw.choice([self.linear(), self.draw.choice(self.model.layers)])
        self.draw.choice([module.register_forward_pre_hook, module.register_forward_hook])(hook)
        self.hooks.append(hook)

    def do_write(self):
        writes = [lambda it: it.mul_(0.5), lambda it: it.neg_(), lambda it: it[0].fill_(0.25)]
        writes += [
            lambda it: torch._foreach_mul_([it], 0.5),
            lambda it: torch.from_dlpack(it.detach()).mul_(0.5),
        ]
        self.draw.choice(writes)(self.target())

    def do_write_on_a_thread(self):
        THREAD.submit(torch.no_grad()(self.do_write)).result()

    def do_read(self):
        self.seen.append(self.target().clone())

    def do_view(self):
        self.views.append(self.target().data if self.draw.random() < 0.5 else self.target().detach())

    def do_export(self):
        self.views.append(torch.from_dlpack(torch.to_dlpack(self.target().detach())))

    def do_drop_views(self):
        self.seen += [view.clone() for view in self.views]
        self.views.clear()

    def do_rebind(self):
        weight = self.linear().weight
        weight.data = weight.data * 0.5

    def do_tie(self):
        self.linear().weight.data = self.linear().weight.data

    def do_replace(self):
        other = self.linear().weight
        self.linear().weight = self.draw.choice([other, nn.Parameter(other), nn.Parameter(other * 2)])

    def do_write_a_state(self):
        self.linear().state_dict()["weight"].mul_(0.5)

    def do_convert(self):
        self.model.to(self.draw.choice([torch.float32, torch.float64, self.x.device]))

    def do_load(self):
        state = {name: each * 0.5 for name, each in self.model.named_parameters(remove_duplicate=False)}
        self.model.load_state_dict(state, assign=self.draw.random() < 0.3)

    def run(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")] + [self.do_call] * 4
        for step in self.draw.choices(steps, k=12):
            step()
        self.do_call(), self.do_drop_views()
        return [each.cpu() for each in (*self.seen, *self.model.state_dict().values())]


THREAD = ThreadPoolExecutor(1)


# The width of the layers, how many programs to try, and the options for each seed and size of a layer.
HOUSINGS = {
    "plain": (16, 400, lambda seed, size: {}),
    "not pinned": (16, 200, lambda seed, size: {"host_budget": seed % 3 * size}),
    "in a file": (32, 100, lambda seed, size: {"host_budget": seed % 3 * size}),
    "packed": (48, 60, lambda seed, size: {"pack": True, "host_budget": [None, None, 2 * size][seed % 3]}),
}


@pytest.mark.filterwarnings("ignore:the offloaded model has outgrown")
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("housing", HOUSINGS)
def test_no_program_can_tell_the_models_apart(device, housing, tmp_path):
    side, rounds, options = HOUSINGS[housing]
    first, uploaded, size = int(os.environ.get("SEARCH_SEED", 0)), 0, 2 * (4 * side * side + 256)
    seeds = range(first, first + int(os.environ.get("SEARCH_ROUNDS", rounds)))
    torch.save(twins(lambda: Stack(COUNT, side), device)[0].state_dict(), path := tmp_path / "model.pt")
    saved = path.read_bytes()
    for seed in seeds:
        model, resident, x = twins(lambda: Stack(COUNT, side), device)
        if housing == "in a file":
            model.load_state_dict(torch.load(path, mmap=True), assign=True)
        LateLink.reads_early = seed % 2
        budget = [size, None, 7 * size // 2, "1GiB", None][seed % 5]
        handle = offload(model, device, budget, **options(seed, size))
        if budget is None and housing != "plain":
            assert handle.stats()["pinned"] < 0.95 * COUNT * size
        ours, theirs = (Program(each, seed, x[:, :side].clone()).run() for each in (model, resident))
        assert len(ours) == len(theirs) and all(map(torch.equal, ours, theirs)), f"SEARCH_SEED={seed}"
        uploaded += handle.stats()["uploaded"]
        handle.remove(), assert_same_state(model, resident)
    assert path.read_bytes() == saved and (uploaded > 5 * size * len(seeds) or len(seeds) < 20)
