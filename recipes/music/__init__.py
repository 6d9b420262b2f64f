"""A caption to MIDI. The commands are in __main__.py."""
