"""This package holds the parts of `accelerator_benchmark.py`.

`plan` lists the jobs, `runner` gives each a process, and `report` keeps what they find. The first
process never opens the device, and its modules must import quickly.
"""

from accelerator import checkout

checkout.put_on_path()
