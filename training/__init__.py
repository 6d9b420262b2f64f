"""What the training loop calls, and a first reading can skip."""
