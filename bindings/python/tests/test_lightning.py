"""`pinpool.lightning.CheckpointIO` on a slow disk, beside Lightning's own."""

import logging
import os
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import HERE

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

import pinpool.lightning  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from pinpool._checkpoint import files, queue  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.steps = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, *_):
        self.log("score", [3.0, 1.0, 4.0, 1.5, 5.0, 9.0, 2.0, 6.0][self.global_step])
        return -self.steps

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def trainer(device, plugins, steps=8, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    plugins = [*plugins, lightning.fabric.plugins.environments.LightningEnvironment()]
    return lightning.Trainer(
        accelerator=device, devices=1, max_steps=steps, plugins=plugins, **quiet, **options
    )


@pytest.fixture(autouse=True)
def slow_disk(monkeypatch):
    land = queue.Queue.land
    monkeypatch.setattr(queue.Queue, "land", lambda *both: time.sleep(0.03) or land(*both))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"monitor": "score", "save_top_k": 3, "save_last": True},
        {"monitor": "score", "save_top_k": 2, "filename": "best"},
        {"monitor": "score", "mode": "max", "save_top_k": 2, "save_last": "link"},
    ],
    ids=str,
)
def test_a_run_and_its_resumption_keep_the_checkpoints_that_lightning_would(tmp_path, device, options):
    def outcome(folder, *plugins):
        for steps, resume in [(5, None), (8, "last" if "save_last" in options else None)]:
            keeper = ModelCheckpoint(folder, every_n_train_steps=1, **options)
            trainer(device, plugins, steps, callbacks=keeper).fit(Model(), range(99), ckpt_path=resume)
        steps = {path.name: torch.load(path)["state_dict"]["steps"].item() for path in folder.iterdir()}
        return steps, os.path.basename(keeper.best_model_path)

    assert outcome(tmp_path / "ours", pinpool.lightning.CheckpointIO()) == outcome(tmp_path / "theirs")


def test_a_checkpoint_loads_while_it_is_still_being_saved(tmp_path, device):
    runner = trainer(device, [io := pinpool.lightning.CheckpointIO()], 2, enable_checkpointing=False)
    runner.fit(Model(), range(9))
    runner.save_checkpoint(tmp_path / "new" / "a.ckpt")
    assert Model.load_from_checkpoint(tmp_path / "new" / "a.ckpt").steps == 2
    io.save_checkpoint({"step": 1}, f"file://{tmp_path}/b.ckpt")
    assert not (tmp_path / "b.ckpt").exists() and io.load_checkpoint(tmp_path / "b.ckpt") == {"step": 1}
    io.save_checkpoint({"step": 2}, "memory://c.ckpt")
    assert io.load_checkpoint("memory://c.ckpt") == {"step": 2}


def test_an_old_checkpoint_stays_until_its_successor_has_landed_and_if_that_fails(
    tmp_path, disk, monkeypatch
):
    io, old = pinpool.lightning.CheckpointIO(), tmp_path / "old"
    old.touch(), io.save_checkpoint({}, tmp_path / "new"), io.remove_checkpoint(old)
    assert old.exists()
    disk.set(), io.teardown(), disk.clear()
    assert os.listdir(tmp_path) == ["new"]

    monkeypatch.setattr(files, "write_bytes", lambda *_: os.stat(tmp_path / "absent"))
    io.save_checkpoint({}, tmp_path / "newer"), io.remove_checkpoint(tmp_path / "new"), disk.set()
    with pytest.raises(OSError):
        io.teardown()
    assert os.listdir(tmp_path) == ["new"]


def test_every_rank_finds_the_checkpoint_once_fit_has_returned(tmp_path):
    program = """
        import os, time, lightning, pinpool.lightning
        from test_lightning import Model, ModelCheckpoint, queue
        land = queue.Queue.land
        queue.Queue.land = lambda *both: time.sleep(1) or land(*both)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        options = dict(accelerator="cpu", strategy="ddp", devices=2, max_steps=1)
        cluster = lightning.fabric.plugins.environments.LightningEnvironment()
        plugins = [pinpool.lightning.CheckpointIO(), cluster]
        keeper = ModelCheckpoint(".", "only", every_n_train_steps=1)
        lightning.Trainer(plugins=plugins, callbacks=keeper, **options, **quiet).fit(Model(), range(9))
        print(os.path.exists("only.ckpt"))
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def rank(number):
        command, variables = (
            [sys.executable, "-c", textwrap.dedent(program)],
            HERE | address | {"LOCAL_RANK": number},
        )
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200
        )

    assert [each.stdout.split()[-1:] for each in ThreadPoolExecutor().map(rank, "01")] == [["True"]] * 2
