"""The training engine. Imports no Lightning."""
