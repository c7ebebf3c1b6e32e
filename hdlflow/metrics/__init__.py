"""Classification and ranking metrics, evaluation reports and the paired bootstrap."""
