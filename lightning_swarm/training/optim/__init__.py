"""Tracking, saving and rebuilding the user's optimizers and schedulers."""
