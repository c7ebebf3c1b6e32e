"""HDLTex++ as published: one network for each parent, trained in Keras and served as ONNX."""
