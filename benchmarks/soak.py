"""Many runs on the lab's real Slurm, each with a random fault. Counts wrong results and jobs left behind.

The seed fixes each run's fault and shape, but not the timing of the machine. Needs root.
"""

import argparse
import os
import random
import sys
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.soak_faults import FAULTS, Trial, WrongResult
from tests.lab import accounts, faults
from tests.lab.cluster import Lab, running_cluster


@dataclass
class Result:
    fault: str
    wrong: bool = False
    jobs_left: int = 0
    trouble: str = ""


def deal(runs: int, seed: int, names: list[str]) -> list[str]:
    """From shuffled decks, so that every fault has its turn."""
    dice = random.Random(seed)
    return [name for _ in range(0, runs, len(names)) for name in dice.sample(names, len(names))][:runs]


def one_run(lab: Lab, disk: Path, name: str, dice: random.Random) -> Result:
    session, result = lab.session(), Result(name)
    try:
        FAULTS[name](Trial(session, dice, disk))
    except Exception as error:
        result.wrong = isinstance(error, WrongResult)
        result.trouble = traceback.format_exc(-3) + session.all_logs()
    result.jobs_left = sum(item.startswith("job ") for item in faults.leftovers(session))
    lab.clear()
    return result


def one_lab(image: Path, seed: int, queue: deque[tuple[int, str]]) -> list[Result]:
    """A lab has one run at a time, since some faults hit all of it."""
    results = []
    with faults.small_disk() as disk, running_cluster(image) as lab:
        while True:
            try:
                number, name = queue.popleft()
            except IndexError:
                return results
            start = time.monotonic()
            results.append(result := one_run(lab, disk, name, random.Random(f"{seed}/{number}")))
            verdict = f"FAILED\n{result.trouble}" if result.trouble else "ok"
            print(f"{number:3} {name:34} {time.monotonic() - start:4.0f} s  {verdict}", flush=True)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--labs", type=int, default=3, help="clusters side by side")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="only this one; may be repeated")
    options = parser.parse_args(arguments)
    if min(options.runs, options.labs) < 1:
        parser.error("--runs and --labs must be at least 1")
    if os.geteuid() != 0:
        parser.error("the lab needs root")
    accounts.make_accounts()
    image = accounts.built_image()
    accounts.home(accounts.ALICE).chmod(0o755)

    queue = deque(enumerate(deal(options.runs, options.seed, options.fault or list(FAULTS)), start=1))
    with ThreadPoolExecutor(options.labs) as pool:
        try:
            labs = [pool.submit(one_lab, image, options.seed, queue) for _ in range(min(options.labs, options.runs))]
            results = [result for lab in labs for result in lab.result()]
        finally:
            queue.clear()  # After Ctrl-C, each lab ends its run and goes down.

    wrong, left = sum(r.wrong for r in results), sum(r.jobs_left for r in results)
    other = sum(bool(r.trouble) and not r.wrong for r in results)
    print(f"\n{len(results)} runs, {len({r.fault for r in results})} kinds of fault, seed {options.seed}")
    print(f"Wrong results:    {wrong}\nJobs left behind: {left}")
    print(f"Other failures:   {other} (a hang, a wrong status, a stray process or scratch folder)")
    return 1 if wrong or left or other else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
