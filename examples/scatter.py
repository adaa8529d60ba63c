"""Send arrays straight to the workers, compute on them there, and fetch the result.

With several clients at once: ibstack run --workers 8 --clients 3 examples/scatter.py
On a run that is up:           apptainer exec IMAGE python examples/scatter.py
"""

import numpy as np

import ibstack

with ibstack.connect() as client:
    blocks = [np.full(1_000_000, number, dtype=np.float64) for number in range(8)]
    # direct=True goes past the scheduler. hash=False keeps one client's blocks apart from another's.
    placed = client.scatter(blocks, direct=True, hash=False)
    total = sum(client.gather(client.map(np.sum, placed)))
    print(f"Sum of {len(blocks)} blocks: {total:.0f}")
