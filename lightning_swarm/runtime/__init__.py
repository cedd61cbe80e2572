"""Runs the protocol on a network thread, and gives training a blocking client for it."""
