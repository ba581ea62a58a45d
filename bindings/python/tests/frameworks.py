"""Runs the loaders that frameworks build, and prints a line of results for each.

    frameworks.py stock|installed FRAMEWORK...

With "installed", it fails unless each one's batches have all crossed through the pool.
"""

import io
import logging
import sys
import tarfile
import tempfile
import warnings
import zlib

import numpy as np
import pinpool.torch
import samples
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

PINS = {"num_workers": 2, "pin_memory": True}
DATA = TensorDataset(torch.rand(96, 300, generator=torch.manual_seed(0)), torch.arange(96) % 3)


def digest(batches):
    tensors = (leaf for batch in batches for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
    return [
        (t.device.type, t.is_pinned(), t.stride(), zlib.crc32(t.cpu().contiguous().numpy())) for t in tensors
    ]


def accelerate():
    from accelerate import Accelerator

    # Accelerate rebuilds both as loaders of its own.
    loaders = DataLoader(DATA, 8, shuffle=True, **PINS), pinpool.torch.DataLoader(DATA, 8, **PINS)
    results = []
    for loader in Accelerator().prepare(*loaders):
        before = pinpool.torch.activity()["loader_batches"]
        results.append(digest(loader))
        assert pinpool.torch.activity()["loader_batches"] - before == 12 * (sys.argv[1] == "installed")
    return results


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    results = []
    for dataset, shuffle in [(DATA, True), (samples.Stream(), None)]:
        first, resumed = (StatefulDataLoader(dataset, 1, shuffle, **PINS) for _ in range(2))
        batches = iter(first)
        results += digest(next(batches) for _ in range(5))
        resumed.load_state_dict(first.state_dict())
        rest = digest(resumed)
        assert len(rest) == len(digest(batches)) > 0
        results += rest
    return results


def trainer():
    import transformers

    transformers.logging.set_verbosity_error()
    sizes = {"vocab_size": 100, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation="eager"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (64, 32))]
    options = {"dataloader_num_workers": 2, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    runner = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **options), train_dataset=rows
    )
    runner.remove_callback(transformers.PrinterCallback)
    return runner.train().training_loss


def lightning():
    import lightning

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(300, 3)

        def training_step(self, batch, _):
            losses.append(loss := torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    runner = lightning.Trainer(max_epochs=2, devices=1, plugins=environment, **quiet)
    runner.fit(Model(), DataLoader(DATA, 8, shuffle=True, **PINS))
    return [loss.item() for loss in losses]


def timm():
    import timm.data
    import torchvision

    pictures = torchvision.datasets.FakeData(32, (3, 64, 64))
    options = {"use_prefetcher": torch.cuda.is_available(), "is_training": True}
    return digest(timm.data.create_loader(pictures, (3, 48, 48), 8, **options, **PINS))


def webdataset():
    import webdataset

    for shard in range(2):
        with tarfile.open(f"{folder}/{shard}.tar", "w") as archive:
            for row in range(16):
                np.save(file := io.BytesIO(), np.full(20_000, 16 * shard + row))
                member = tarfile.TarInfo(f"{row}.npy")
                member.size = file.tell()
                archive.addfile(member, io.BytesIO(file.getvalue()))
    rows = webdataset.WebDataset(f"{folder}/{{0..1}}.tar", shardshuffle=False).decode().to_tuple("npy")
    return digest(webdataset.WebLoader(rows.batched(4), batch_size=None, **PINS))


def torch_geometric():
    from torch_geometric import data, loader

    graphs = [
        data.Data(torch.rand(5 + n, 8), torch.randint(5, (2, 9)), y=torch.tensor([n])) for n in range(24)
    ]
    return digest(batch.to_dict() for batch in loader.DataLoader(graphs, 4, shuffle=True, **PINS))


warnings.simplefilter("ignore"), logging.disable(logging.WARNING)
if sys.argv[1] == "installed":
    pinpool.torch.install()
with tempfile.TemporaryDirectory() as folder:
    for name in sys.argv[2:]:
        before, _ = pinpool.torch.activity()["loader_batches"], torch.manual_seed(0)
        print(name, globals()[name]())
        counts = pinpool.torch.activity()
        assert (counts["loader_batches"] > before, counts["loader_fallbacks"]) == (
            sys.argv[1] == "installed",
            0,
        )
