"""An offloaded model whose weights are used by other threads, and by collectives."""

import functools
import gc
import itertools
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from conftest import HERE, needs_gpu, run  # noqa: E402
from offloading import LAYER, Stack, is_mirrored, note_mirrored, twins  # noqa: E402
from offloading import late_link as late_link  # noqa: E402
from pinpool._offload import operands, threads, watch  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from test_offload_changes import inside, weight  # noqa: E402

FORMS = pytest.mark.parametrize(
    "options", [{}, {"pack": True}, {"host_budget": 0}], ids=["plain", "packed", "not pinned"]
)


@pytest.mark.parametrize("how", ["load_state_dict", "data", "in place", "kept views"])
def test_no_write_is_lost_and_no_read_is_wrong_while_another_thread_runs_the_model(device, how):
    model, _, x = twins(lambda: Stack(3), device)
    _, is_done, calls = offload(model, device), threading.Event(), []

    def keep_running():
        while not is_done.is_set():
            with torch.set_grad_enabled(len(calls) % 20 > 10):
                calls.append(model(x).shape)

    kept = [each.data for each in model.parameters() if how == "kept views"]
    running, value = ThreadPoolExecutor(1).submit(keep_running), 0
    try:
        while (value := value + 1) < 1000 or len(calls) < 60 and not running.done():
            if how == "load_state_dict":
                model.load_state_dict(
                    {name: torch.full(it.shape, value) for name, it in model.named_parameters()}
                )
            else:
                [(each.data if how == "data" else each).fill_(value) for each in kept or model.parameters()]
            assert all(bool((each == value).all()) for each in model.parameters())
    finally:
        is_done.set(), running.result()


def test_a_layer_is_not_mirrored_while_another_thread_could_use_a_view_of_it(device):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device)
    seen, view, is_done = note_mirrored(it.up for it in model.layers), weight(model).data, threading.Event()
    threading.Thread(target=is_done.wait, daemon=True).start()
    assert torch.equal(model(x), resident(x))
    del view
    model(x), is_done.set()
    assert seen == [True, False, True, True, True, True]


def test_threads_that_need_each_others_weights_do_not_deadlock(device):
    (first, resident, x), (second, _, _) = (twins(Stack, device) for _ in range(2))
    threads, shared = ThreadPoolExecutor(4), (first.layers[0], resident.layers[0])
    for model, child in zip((first, resident), shared, strict=True):
        through_pool = lambda _, __, out, child=child: threads.submit(child, out).result(20)  # noqa: E731
        model.layers[3].register_forward_hook(through_pool)
    offload(first, device, LAYER), offload(second, device, LAYER)
    work = lambda a, b: [(a(x), weight(a) - weight(b))[1].any() for _ in range(20)]  # noqa: E731
    both = threads.submit(work, first, second), threads.submit(work, second, first)
    assert not any(any(each.result(60)) for each in both) and torch.equal(first(x), resident(x))


def test_threads_that_offload_a_processs_first_models_together():
    program = """
        import sys, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        from offloading import Stack, twins
        from pinpool._offload import attach
        from pinpool.torch import offload

        def run(model, resident, x):
            together.wait(), offload(model, "cpu")
            assert all(torch.equal(model(x), resident(x)) for _ in range(3))

        depth = lambda it: 1 + depth(it.__wrapped__) if hasattr(it, "__wrapped__") else 0
        together, _ = threading.Barrier(count := int(sys.argv[1])), sys.setswitchinterval(1e-5)
        list(ThreadPoolExecutor(count).map(run, *zip(*[twins(Stack, "cpu") for _ in range(count)])))
        print(*map(depth, (attach.Call.begin, torch.nn.Module._apply, torch.Tensor.data_ptr)))
    """
    assert run(program, 4, env=HERE) == run(program, 1, env=HERE)


class Slow:
    """An operation that reads a tensor's address, and writes there only once it is let go.

    It runs no Python of its own meanwhile, as one that waits for the GPU or for a compiler does not.
    """

    def __init__(self):
        self.lock, self.has_started = threading.Lock(), threading.Event()
        self.lock.acquire()

    def fill(self, tensor):
        """All its work is done when the result is iterated."""
        torch.Tensor.size(tensor), tensor.is_pinned()
        address = torch._C.TensorBase.data_ptr(tensor)
        storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, tensor.nbytes)
        target = torch.empty(0, device=tensor.device).set_(storage)
        self.has_started.set()
        return map(target.fill_, map(self.lock.acquire, [True]))

    def start(self, work):
        self.thread = threading.Thread(target=work, daemon=True, name="slow")
        self.thread.start(), self.has_started.wait(20)

    def finish(self):
        self.lock.release(), self.thread.join()


@FORMS
@pytest.mark.parametrize("how", ["name", "kept view", "list", "call"])
def test_a_layers_call_outlasts_a_long_operation_that_started_in_it(device, options, how):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device, **options)
    slow, own = Slow(), weight(model)
    view, everything = own.detach() if how == "kept view" and options else own, list(model.parameters())
    work = {
        "name": lambda: list(slow.fill(own)),
        "kept view": lambda: list(slow.fill(view)),
        "list": lambda: list(slow.fill(*everything[4:5])),
        "call": lambda: list(*map(slow.fill, held := [model.get_parameter("layers.1.up.weight")])) and held,
    }[how]
    model(x), inside(model, 1, lambda: (slow.start(work), threading.Timer(0.8, slow.lock.release).start()))
    model(x), slow.thread.join()
    assert bool((own == 1).all())


def test_a_layer_reads_at_home_while_an_earlier_operation_lasts(device):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device), model(x), weight(resident).fill_(1)
    slow, own, seen = Slow(), weight(model), note_mirrored(it.up for it in model.layers)
    slow.start(lambda: list(slow.fill(own)))
    with model.layers[1].register_forward_pre_hook(lambda *_: slow.finish()):
        assert torch.equal(model(x), resident(x))
    model(x)
    assert seen == [True, False, True, True, True, True]


def test_an_operation_that_never_ends_is_refused_and_nothing_is_lost(device, monkeypatch):
    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device), weight(resident).fill_(1), monkeypatch.setattr(watch, "_AT_LENGTH", 0.2)
    slow, own = Slow(), weight(model)
    with model.layers[1].register_forward_hook(lambda *_: slow.start(lambda: list(slow.fill(own)))):
        with pytest.raises(RuntimeError, match=r"threads \['slow'\]"):
            model(x)
    slow.finish()
    assert torch.equal(model(x), resident(x)) and not is_mirrored(own)


def test_threads_that_wait_or_have_other_tensors_keep_no_layer_at_home(device):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device)
    slow, other, lock = Slow(), torch.ones(4), threading.Lock()

    def serve():
        with torch.no_grad(), lock:
            model(x)

    with lock, ThreadPoolExecutor(2) as pool:
        slow.has_started.set(), slow.start(lambda: (other, slow.lock.acquire()))
        pool.submit(serve), pool.submit(time.sleep, 0.3)
        seen, _names = note_mirrored(it.up for it in model.layers), list(model.parameters())
        with torch.enable_grad():
            model(x).sum().backward()
        lock.release(), pool.shutdown(), lock.acquire(), slow.finish()
    assert seen == [True] * 6


@FORMS
def test_a_thread_that_goes_from_one_write_straight_to_the_next(device, options):
    model, _, x = twins(lambda: Stack(3, 512), device)
    offload(model, device, **options)
    view, x, calls = weight(model).detach() if options else weight(model), x.new_ones(512), []
    view.zero_(), model(x), model(x)

    @torch.no_grad()
    def count(total=0):
        while len(calls) < 40:
            view.add_(1)
            total += 1
        return total

    total = ThreadPoolExecutor(1).submit(count)
    while len(calls) < 40:
        calls.append(model(x))
    assert total.result() > 0 and bool((view == total.result()).all())


def test_a_thread_that_is_always_in_an_operation_is_paused_and_keeps_nothing_alive(monkeypatch):
    model, _, x = twins(lambda: Stack(3), "cpu")
    offload(model, "cpu"), monkeypatch.setattr(watch, "_BRIEFLY", 5)
    seen, own, is_running = note_mirrored(it.up for it in model.layers), weight(model), [True]

    def work():
        while is_running:
            next(naps, own)

    naps, interval = map(time.sleep, itertools.repeat(0.01)), sys.getswitchinterval()
    sys.setswitchinterval(10), gc.disable(), (thread := threading.Thread(target=work)).start()
    try:
        model(x), is_running.clear(), thread.join()
        kept, model = weakref.ref(model), None
        assert all(seen) and kept() is None
    finally:
        is_running.clear(), sys.setswitchinterval(interval), gc.enable()


def test_a_bound_method_that_a_pool_runs(device):
    model, _, x = twins(lambda: Stack(3, 1024), device)
    offload(model, device), weight(model.requires_grad_(False)).zero_()
    pool, ones, sums = ThreadPoolExecutor(1), x.new_ones(1024, 4096), []
    inside(model, 1, lambda: (sums.append(pool.submit(weight(model).addmm_, ones, ones.T)), time.sleep(0.01)))
    model(x.new_ones(1024)), sums[0].result()
    assert bool((weight(model) == 4096).all())


class Stopping:
    """Its `call` and `+=` wait for a lock, in C."""

    def __init__(self):
        (lock := threading.Lock()).acquire()
        self.lock, self.call = lock, functools.partial(next, map(lock.acquire, [True]))
        self.__class__ = type("Own", (Stopping,), {"__iadd__": staticmethod(self.call)})


def operands_of(source, **variables):
    """Those of a thread that has stopped in `stop(...)`, in `+=` on `box.stopping`, or at `lock`."""
    stopping, source = Stopping(), "def work(w, other):\n    " + source.replace("\n", "\n    ")
    variables["box"].stopping = stopping
    exec(source, scope := variables | {"torch": torch, "stop": stopping.call, "lock": stopping.lock})
    (thread := threading.Thread(target=scope["work"], args=(scope["w"], scope["other"]))).start()
    seen = None
    while seen != (seen := ((frame := threads.others()[thread.ident]).f_code, frame.f_lasti)):
        time.sleep(0.05)
    found = operands.of(frame)
    stopping.lock.release(), thread.join()
    return {"w" if it is scope["w"] else "other" if it is scope["other"] else "unknown" for it in found}


@pytest.mark.parametrize(
    "source, expected",
    [
        ("stop(w)", {"w"}),
        ("stop([\nw,\nother if box else 0,\nbox or 0])", {"w", "other"}),
        ("stop([w, *[it for it in 'ab'], len('')])", {"w", "unknown"}),
        ("stop(model.layers[1].up.weight.data)", {"w"}),
        ("stop(box.by_name['w'])", {"w"}),
        ("stop(box.pairs)", {"w", "other"}),
        ("stop(box.method)", {"w"}),
        ("stop(box.partial)", {"w", "other"}),
        ("box.stopping += w", {"w"}),
        ("box.by_name['pair'] = [w, box.stopping]\nbox.by_name['pair'][1:][0] += other", {"w", "other"}),
        ("for it in [w]:\n  try: 1 / 0\n  except ArithmeticError: stop(it)", {"w"}),
        ("stop(model)", {"unknown"}),
        ("stop(box.get().add_)", {"unknown"}),
        ("stop([torch.add, box.get()])", {"unknown"}),
        ("stop([other] * 9999)", {"other"}),
        ("w.sum(), stop(0)", set()),
        ("type(model)(stop(0))", set()),
        ("if w.dtype == other.dtype:\n  with torch.no_grad(), lock: pass", set()),
        ("stop(box.get())", set()),
        ("stop(box.rows)", set()),
        ("stop(model.training)", set()),
    ],
)
def test_what_an_operation_may_have_been_given(source, expected):
    w, other = weight(model := Stack(2)), torch.zeros(())
    box = types.SimpleNamespace(by_name={"w": w, "other": other}, pairs=[(w, other)], get=lambda: w)
    box.method, box.partial, box.rows = w.add_, functools.partial(torch.add, w, out=other), [[0] * 999] * 999
    assert operands_of(source, w=w, other=other, model=model, box=box) == expected


def test_a_look_at_a_thread_keeps_none_of_its_values_alive():
    first, second, kept = Stopping(), Stopping(), []

    def work():
        kept.append(weakref.ref(tensor := torch.ones(1))), first.call(tensor)
        del tensor
        second.call()

    (thread := threading.Thread(target=work)).start(), time.sleep(0.3)
    assert operands.of(threads.others()[thread.ident])
    first.lock.release(), time.sleep(0.3)
    is_freed = kept[0]() is None
    second.lock.release()
    assert is_freed


def test_a_collective_that_is_still_under_way_when_its_layer_starts(tmp_path):
    program = """
        import sys, torch, torch.distributed as dist
        from offloading import WIDTH, Stack, note_mirrored
        from pinpool.torch import offload

        rank, x, _ = int(sys.argv[1]), torch.ones(WIDTH), torch.set_grad_enabled(False)
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        first, model = ((torch.manual_seed(seed), Stack(3))[1] for seed in (0, rank))
        meeting = dist.new_group()
        if rank:
            offload(model, "cpu")
        else:
            dist.barrier(meeting)
        works = [dist.broadcast(it, 0, async_op=True) for it in model.parameters()]
        wait = lambda *_: (rank and dist.barrier(meeting), [it.wait() for it in works], None)[2]
        with model.layers[0].register_forward_pre_hook(wait):
            assert torch.equal(model(x), first(x))
        seen = note_mirrored(it.up for it in model.layers)
        assert torch.equal(model(x), first(x)) and all(seen)
        dist.destroy_process_group()
    """
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run(program, rank, tmp_path / "meeting", env=HERE), range(2)))


@needs_gpu
def test_a_copy_from_the_host_that_waits_long_for_the_gpu():
    model, _, _ = twins(lambda: Stack(3, 1024), "cuda")
    offload(model), model(x := torch.ones(1024, device="cuda"))
    pool, ones, copies = ThreadPoolExecutor(1), torch.ones(1024, 1024), []

    def start():
        torch.cuda._sleep(2_000_000_000)
        copies.append(pool.submit(torch.no_grad()(lambda: weight(model).copy_(ones)))), time.sleep(0.1)

    inside(model, 1, start), model(x), copies[0].result()
    assert bool((weight(model) == 1).all())
