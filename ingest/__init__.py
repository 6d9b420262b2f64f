"""From users' files to datasets: find them, read them, tokenize them once, and split the result."""
