"""Membership, rounds, the exchange and state transfer. Knows nothing of Lightning or of training."""
