"""Lightning's hooks: the clock, data, precision, devices and checkpoints."""
