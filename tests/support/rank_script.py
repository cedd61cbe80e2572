"""Runs a pickled job in every rank that a launcher starts, and stores each rank's outcome beside the job."""

import os
import pydoc
import sys
import warnings
from pathlib import Path

import cloudpickle

from tests.support.paths import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it.


def use_warning_filters_of_pytest():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for line in project["tool"]["pytest"]["ini_options"]["filterwarnings"]:
        action, message, category, module, *_ = [*line.split(":"), "", "", ""]
        warnings.filterwarnings(action, message, pydoc.locate(category or "Warning"), module)


use_warning_filters_of_pytest()
job = Path(sys.argv[1])
outcome = None
try:
    outcome = cloudpickle.loads(job.read_bytes())()
except BaseException as error:
    outcome = error
    raise
finally:
    rank = os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK", "0")
    job.with_suffix(f".{rank}").write_bytes(cloudpickle.dumps(outcome))
