"""Estimating and saving device memory."""
