import sys

from lightning_swarm.cli.main import main

sys.exit(main())
