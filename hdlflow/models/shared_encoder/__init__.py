"""The default HDLTex++ model: one output for each edge, over a shared text representation."""
