"""What is stored: tokenizers, prepared folders, runs, the model's code, and earlier formats."""
