"""The demo: three local peers train one CNN, and their results are compared."""

import json
import tempfile
from pathlib import Path

from lightning_swarm.cli.launch import launch

PEERS = 3


def demo() -> int:
    """Run the demo's peers and print their results. Return 0 if they end with the same weights."""
    print(f"Training a CNN on 8x8 handwritten digits with {PEERS} peers. The last one joins late.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if status := launch("lightning_swarm.cli.demo_peer", [folder], PEERS, module=True, late_peers=1):
            return status
        results = [json.loads(Path(folder, f"{index}.json").read_text()) for index in range(PEERS)]
    total = sum(result["samples"] for result in results)
    print("\npeer  batch  first step  share of samples  held-out accuracy  weights")
    for index, result in enumerate(results):
        print(
            f"{index:>4}  {result['batch']:>5}  {result['first_step']:>10}  {result['samples'] / total:>16.1%}  "
            f"{result['accuracy']:>17.1%}  {result['weights'][:12]}"
        )
    if len({result["weights"] for result in results}) > 1:
        print("\nThe peers hold different weights.")
        return 1
    print(f"\nAll {PEERS} peers hold the same weights after {results[0]['steps']} steps.")
    return 0
