"""File access: atomic writes, S3 and HTTP, compressed text, and table formats."""
