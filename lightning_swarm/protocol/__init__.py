"""The state machine that orders the swarm's rounds. Imports neither torch nor asyncio."""
