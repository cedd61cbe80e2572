"""Secrets, identities and admission to a swarm."""
