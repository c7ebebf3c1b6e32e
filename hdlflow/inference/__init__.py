"""The fitted classifier: label selection, out-of-distribution flags and explanations."""
