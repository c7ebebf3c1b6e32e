"""Document formats, label parsing, preprocessing, deduplication, splits and data sets."""
