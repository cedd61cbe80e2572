"""Averaging logged values and merging metric states over the swarm."""
