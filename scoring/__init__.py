"""How good a model is: its scores, the text that they are taken on, results and plots."""
