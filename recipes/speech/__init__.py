"""Speech to text. The commands are in __main__.py."""
