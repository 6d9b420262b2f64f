"""What is stored beside the weights: tokenizer files, logs, fingerprints and earlier formats."""
