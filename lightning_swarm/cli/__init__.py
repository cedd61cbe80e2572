"""The `lightning-swarm` command."""
