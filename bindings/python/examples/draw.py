"""Draws a picture with a pipeline of diffusers that is quantized to 8 bits, and that shares one budget.

python draw.py [MODEL] [--budget SIZE] [--prompt TEXT] [--steps N] [--out FILE]

It needs diffusers, transformers and torchao.
"""

import argparse

import pinpool.torch
import torch
from diffusers import DiffusionPipeline
from torchao.quantization import Int8WeightOnlyConfig, quantize_

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="black-forest-labs/FLUX.1-schnell", help="a name on the hub, or a folder"
)
parser.add_argument("--budget", default="50%", help="such as 4GiB; default: half of the device's memory")
parser.add_argument("--prompt", default="A lighthouse at dusk")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--out", default="picture.png")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
pipeline = DiffusionPipeline.from_pretrained(options.model, torch_dtype=torch.bfloat16)
quantize_(getattr(pipeline, "transformer", None) or pipeline.unet, Int8WeightOnlyConfig())
handle = pinpool.torch.offload(pipeline, device, options.budget)

pipeline(options.prompt, num_inference_steps=options.steps).images[0].save(options.out)
figures = {name: size >> 20 for name, size in handle.stats().items()}
print(
    f"Wrote {options.out}. At most {figures['peak']} MiB were on the device, and {figures['pinned']} pinned."
)
