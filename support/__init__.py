"""Helpers that know nothing of a model: the console, files, flags, and building the wheel."""
