"""Runs a program once for each value of a parameter. A second call runs only those that have no result yet."""

import subprocess

from distributed import Client

import ibstack


def simulate(rate):
    answer = subprocess.run(["growth-model", str(rate)], capture_output=True, text=True, check=True)
    return float(answer.stdout)


rates = [1.5 + step / 100 for step in range(101)]
with Client():
    populations = ibstack.sweep(simulate, rates, keep="growth-results")
print(f"{len(populations)} runs, from {populations[0]} to {populations[-1]}")
