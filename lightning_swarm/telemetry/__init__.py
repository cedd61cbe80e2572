"""The events and status that logs, progress bars and monitors read."""
