"""An embedding back to its molecule. The commands are in __main__.py."""
