"""Hugging Face's formats and Hub: config.json, weights and tokenizer files, ours and others'."""
