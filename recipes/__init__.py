"""Other kinds of data for the same model and the same loop. The core never imports from here."""
