"""The lowest layer: pools and their settings. Nothing here imports PyTorch."""
