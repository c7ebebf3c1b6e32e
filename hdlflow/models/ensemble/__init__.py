"""The stacked ensemble: base models, and a small network that combines their scores."""
