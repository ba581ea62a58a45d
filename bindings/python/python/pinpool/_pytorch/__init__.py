"""What pinpool knows of PyTorch. Every job builds on this, and it builds on none of them."""
