"""Capturing, loading and reconciling the training state."""
