"""Lightning's names and the strategy, from the package that the variable SWARM_TEST_PACKAGE names."""

import os
from importlib import import_module

PACKAGES = {"lightning.pytorch": "lightning_swarm", "pytorch_lightning": "lightning_swarm.pl"}
PACKAGE = os.environ.get("SWARM_TEST_PACKAGE", "lightning.pytorch")
CLASS_PATH = f"{PACKAGES[PACKAGE]}.SwarmStrategy"
SwarmStrategy = import_module(PACKAGES[PACKAGE]).SwarmStrategy

_MODULES = ["", ".callbacks", ".loggers", ".plugins", ".strategies", ".tuner", ".utilities.exceptions", ".cli"]


def __getattr__(name):
    for module in () if name.startswith("_") else _MODULES:
        if value := getattr(import_module(PACKAGE + module), name, None):
            return value
    raise AttributeError(name)
