"""Steps that several commands share: loading data sets and models, and promotion."""
