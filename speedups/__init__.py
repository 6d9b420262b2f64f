"""Faster ways to the same numbers on particular devices. The model runs without any of them."""
