"""Under `ibstack exec`, a bare Client() imports this before it connects, and so gets what connect() does for CUDA."""

import os
from pathlib import Path

from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.gpu.process import has_gpu, initialize

_spec = RunDirectory(Path(os.environ["IBSTACK_RUN"])).record.spec
initialize(_spec, gpu=has_gpu(_spec))
