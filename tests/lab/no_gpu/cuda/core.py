"""Stands in for cuda.core, and notes each context that is asked for."""

import os
import sys

contexts = []


class Device:
    def __init__(self, index=0):
        self.device = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]

    def set_current(self):
        ucx_had_started = getattr(sys.modules.get("ucxx.core"), "_ctx", None) is not None
        contexts.append({"device": self.device, "before_ucx": not ucx_had_started})

    def sync(self):
        pass
