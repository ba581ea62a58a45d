"""Fine-tunes adapters on a model from Hugging Face, with only a part of its weights on the GPU.

python finetune.py [MODEL] [--text FILE] [--budget SIZE] [--steps N]

It needs transformers and peft. With no GPU, it runs on the host.
"""

import argparse
from pathlib import Path

import pinpool.torch
import torch
from peft import LoraConfig, get_peft_model
from tqdm.auto import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH, BATCH = 64, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--text", type=Path, default=Path(__file__), help="what to learn; default: this program")
parser.add_argument("--budget", help="such as 4GiB; default: the least that overlaps copies with compute")
parser.add_argument("--steps", type=int, default=30)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = torch.tensor(
    AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8-sig"))
)
if len(tokens) < LENGTH:
    parser.error(f"{options.text} has fewer than {LENGTH} tokens")
rows = tokens.unfold(0, LENGTH, 1)
base = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.bfloat16 if device == "cuda" else torch.float32
)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
handle = pinpool.torch.offload(model, device, options.budget)

# From here on, it is any training loop.
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
losses = []
for _ in (bar := trange(options.steps)):
    batch = rows[torch.randint(len(rows), (BATCH,))].to(device)
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    bar.set_postfix(loss=f"{losses[-1]:.2f}")

first, last = (torch.tensor(part).mean() for part in (losses[:5], losses[-5:]))
size = sum(weight.nbytes for weight in model.parameters())
print(f"The loss went from {first:.2f} to {last:.2f}.")
print(f"At most {handle.stats()['peak'] >> 20} of the model's {size >> 20} MiB were on the device at once.")
