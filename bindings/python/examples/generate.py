"""Runs a model from Hugging Face with only a part of its weights on the GPU, or with no GPU at all.

python generate.py [MODEL] [--budget SIZE] [--host-budget SIZE] [--pack] [--prompt TEXT]
"""

import argparse

import pinpool.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="openai-community/gpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--budget", help="such as 4GiB; default: the least that overlaps copies with compute")
parser.add_argument("--host-budget", help="how much may be pinned; default: what the machine can spare")
parser.add_argument("--pack", action="store_true", help="pack the pinned weights, with no loss")
parser.add_argument("--prompt", default="Pinned memory is")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)
handle = pinpool.torch.offload(
    model, device, options.budget, host_budget=options.host_budget, pack=options.pack
)

prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))
size = sum(weight.nbytes for weight in model.parameters())
print(f"At most {handle.stats()['peak'] >> 20} of its {size >> 20} MiB were on the device at once.")
print(f"It keeps {handle.stats()['pinned'] >> 20} MiB pinned.")
