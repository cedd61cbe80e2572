"""Runs a pickled job in every rank that a launcher starts, and stores each rank's outcome beside the job."""

import os
import sys
import warnings
from pathlib import Path

import cloudpickle

warnings.simplefilter("ignore")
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
