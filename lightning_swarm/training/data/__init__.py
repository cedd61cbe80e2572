"""Drawing batches and counting their samples."""
