"""Accumulating, unscaling and encoding this peer's gradients."""
