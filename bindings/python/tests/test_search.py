"""A search for any program that can tell `pinpool.torch.DataLoader` from PyTorch's.

It draws a batch, a loader's arguments and what the program does, and compares all that the program sees.
`SEARCH_SEED` and `SEARCH_ROUNDS` choose the cases.
"""

import collections
import dataclasses
import gc
import os
from multiprocessing.reduction import ForkingPickler

import pytest
from conftest import needs_loaders

torch = pytest.importorskip("torch")

from hypothesis import HealthCheck, assume, given, seed, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402
from pinpool.torch import DataLoader  # noqa: E402
from samples import Box, Reader, Tagged  # noqa: E402
from torch.utils.data import default_collate  # noqa: E402

pytestmark = [
    needs_loaders,
    pytest.mark.filterwarnings(
        "ignore:.*(worker processes in total|multi-threaded|accelerator|slower route)"
    ),
]

SOURCES = {
    "made": lambda rows: torch.stack(rows),
    "collated": default_collate,
    "from NumPy": lambda rows: default_collate([row.view(torch.uint8).numpy() for row in rows]),
}
VIEWS = {
    "all": lambda t: t,
    "but the last": lambda t: t[..., :-1],
    "but the first": lambda t: t[..., 1:],
    "every other": lambda t: t[..., ::2],
    "first row": lambda t: t[:1],
    "one element": lambda t: t[(-1,) * t.dim()][None] if t.numel() else t,
    "transposed": lambda t: t.transpose(0, -1),
    "expanded": lambda t: t.expand(3, *t.shape),
    "windows": lambda t: t.unfold(-1, min(2, t.shape[-1]), 1),
    "bytes": lambda t: t.view(torch.uint8) if t.stride(-1) == 1 and not t.requires_grad else t,
    "empty": lambda t: t[:0],
    "cloned": lambda t: t.clone(),
    "subclass": lambda t: t.as_subclass(Tagged),
}


@dataclasses.dataclass
class Holder:
    items: list


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(enumerate(items)),
    "UserDict": lambda items: collections.UserDict(enumerate(items)),
    "namedtuple": lambda items: Box(items[0], items[1:]),
    "dataclass": Holder,
}


@dataclasses.dataclass
class Leaf:
    source: int
    views: list
    is_learned: bool


@dataclasses.dataclass
class Collate:
    """Makes a few tensors from the indices, and a batch of views of them."""

    sources: list
    tree: object

    def __call__(self, indices):
        def row(index, dtype):
            return (torch.arange(24) + 7 * index).remainder(101).view(4, 6).to(dtype)

        indices = indices if isinstance(indices, list) else [indices]
        made = [SOURCES[how]([row(index, dtype) for index in indices]) for how, dtype in self.sources]
        return self.build(self.tree, made)

    def build(self, tree, made):
        if isinstance(tree, tuple):
            return CONTAINERS[tree[0]]([self.build(branch, made) for branch in tree[1]])
        if not isinstance(tree, Leaf):
            return tree
        tensor = made[tree.source % len(made)]
        for view in tree.views:
            tensor = VIEWS[view](tensor)
        if tree.is_learned and tensor.is_floating_point() and type(tensor) is torch.Tensor:
            return tensor.detach().requires_grad_()
        return tensor


def flatten(batch, tensors):
    """Returns the batch's structure, and adds its tensors to a list."""
    if isinstance(batch, torch.Tensor):
        return tensors.append(batch)
    if isinstance(batch, Holder):
        return Holder, flatten(batch.items, tensors)
    if isinstance(batch, dict | collections.UserDict):
        return type(batch), flatten(list(batch.items()), tensors)
    if isinstance(batch, list | tuple):
        return type(batch), [flatten(item, tensors) for item in batch]
    return batch


def describe(tensors):
    """Each tensor's values and layout, and where it lies beside the first that has its storage."""
    firsts = {}

    def place(number, tensor):
        first, start = firsts.setdefault(tensor.untyped_storage().data_ptr(), (number, tensor.data_ptr()))
        return first, tensor.data_ptr() - start

    return [
        (type(t), t.dtype, t.shape, t.stride(), t.requires_grad, repr(t.tolist()), t.numel() and place(n, t))
        for n, t in enumerate(tensors)
    ]


def watch(kind, collate, options, actions, is_checked):
    """Runs the program, and returns all that it saw."""
    loader = kind(range(3 * len(actions)), collate_fn=collate, **options)
    seen, kept, views, readers = [], [], [], []
    torch.manual_seed(0)
    for _ in range(2):
        batches = iter(loader)
        for action, batch in zip(actions * 3, batches, strict=False):
            tensors = []
            seen.append((flatten(batch, tensors), describe(tensors)))
            # This is a CUDA call, so `describe` cannot make it in a forked child.
            seen.append([tensor.is_pinned() for tensor in tensors])
            plain = [t for t in tensors if t.dtype != torch.bfloat16 and not t.requires_grad]
            if action == "write" and plain:
                plain[0].numpy()[...] = 1
                seen.append(describe(tensors))
            elif action == "keep":
                kept.append(tensors)
            elif action in ("view", "share"):
                views += [tensor.numpy() for tensor in plain]
                # Where PyTorch's own batches are not shared yet, their views would dangle too.
                if action == "share" and options["num_workers"] and not options.get("pin_memory"):
                    ForkingPickler.loads(ForkingPickler.dumps(plain))
            elif action == "fork" and is_checked and options["num_workers"] and not options.get("pin_memory"):
                readers.append(Reader(lambda tensors=tensors: describe(tensors)))
            elif action == "break":
                break
            del batch, tensors, plain
    if actions[-1] == "delete":
        del loader, batches
        gc.collect(1)
    assert all([reader.sees_the_same() for reader in readers])
    return seen, [describe(tensors) for tensors in kept], [repr(view.tolist()) for view in views]


dtypes = st.sampled_from([torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128])
views = st.lists(st.sampled_from(list(VIEWS)), max_size=2)
leaves = st.builds(Leaf, st.integers(0, 2), views, st.sampled_from([False] * 7 + [True]))
branch = lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(inner, min_size=1, max_size=4))  # noqa: E731
trees = branch(st.recursive(leaves | leaves | leaves | st.text(max_size=2) | st.none(), branch, max_leaves=3))
sources = st.lists(st.tuples(st.sampled_from(list(SOURCES)), dtypes), min_size=1, max_size=3)
actions = st.sampled_from(["drop", "keep", "view", "share", "write", "fork", "break", "delete"])


@st.composite
def arguments(draw):
    options = {
        "num_workers": draw(st.sampled_from([1, 2, 1, 0])),
        "batch_size": draw(st.sampled_from([1, 2, None])),
        "shuffle": draw(st.booleans()),
    }
    if options["num_workers"]:
        options |= {"persistent_workers": draw(st.booleans()), "prefetch_factor": draw(st.integers(1, 2))}
        options["multiprocessing_context"] = "fork"
    return options | draw(st.sampled_from([{}, {"pin_memory": False}, {"pin_memory": True}]))


@seed(int(os.environ.get("SEARCH_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("SEARCH_ROUNDS", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.builds(Collate, sources, trees),
    arguments(),
    st.sampled_from([None, None, "8KiB"]),
    st.lists(actions, min_size=2, max_size=5),
)
def test_no_program_can_tell_the_loaders_apart(collate, options, limit, actions):
    try:
        theirs = watch(torch.utils.data.DataLoader, collate, options, actions, is_checked=False)
    except RuntimeError as error:
        # PyTorch cannot pin a tensor that is expanded.
        assume(not (options.get("pin_memory") and "more than one element" in str(error)))
        raise
    assert watch(DataLoader, collate, options | {"limit": limit}, actions, is_checked=True) == theirs
