"""From users' files to datasets: find them, read them, tokenize them once, and map the result."""
