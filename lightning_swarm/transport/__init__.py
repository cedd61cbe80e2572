"""The adapter to hivemind's daemon, DHT and streams."""
