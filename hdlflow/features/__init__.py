"""Text representations that the model families share: TF-IDF, LSA, word vectors and encoders."""
