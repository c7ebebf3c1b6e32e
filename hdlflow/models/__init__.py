"""Model families. Each maps texts to a score matrix of shape (n_documents, n_nodes)."""
