import sys

from specjax.cli import launch

sys.exit(launch())
