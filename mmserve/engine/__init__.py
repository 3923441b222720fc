"""What runs in each step, and what happens when one fails. Plain Python, with no tensors."""
