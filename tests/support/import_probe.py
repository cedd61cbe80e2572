"""Prints which settings of the process change when the package is imported and a strategy is made."""

import asyncio
import json
import logging
import multiprocessing
import os
import signal
import threading
import warnings

import lightning.pytorch  # noqa: F401
import psutil
import torch


def settings():
    return {
        "sharing strategy": torch.multiprocessing.get_sharing_strategy(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "variables": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "logging": (logging.getLevelName(logging.WARNING), logging.root.level, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "event loop": type(asyncio.get_event_loop_policy()),
        "threads": (threading.active_count(), torch.get_num_threads()),
        "children": psutil.Process().children(),
        "random": torch.get_rng_state().tolist(),
    }


before = settings()
__import__("lightning_swarm").SwarmStrategy(8)
print(json.dumps([name for name, value in settings().items() if value != before[name]]))
