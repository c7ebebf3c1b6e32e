"""Tables, plots, the model card and the comparison page."""
