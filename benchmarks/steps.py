"""How often the Recorder reads a random validation step rightly.

python benchmarks/steps.py             seeds 0 to 1,999
python benchmarks/steps.py 400         seeds 0 to 399
python benchmarks/steps.py 400 800     seeds 400 to 799
python benchmarks/steps.py --show 17   one step's recipe, and its error or its numbers
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from generated.outcomes import FAILURES, KINDS, TASKS, check_generator, run


def share(flags):
    return f"{sum(flags) / len(flags):.1%}" if flags else "-"


def print_shares(outcomes):
    groups = {task: [outcome for outcome in outcomes if outcome.recipe["task"] == task] for task in TASKS}
    columns = ["steps", *KINDS, "hidden", "verified"]
    print(" " * 14, *(f"{column:>12}" for column in columns))
    for name, group in (groups | {"all": outcomes}).items():
        cells = [len(group), *(share([outcome.kind == kind for outcome in group]) for kind in KINDS)]
        cells.append(share([outcome.recipe["hidden"] for outcome in group]))
        cells.append(share([outcome.verified == 1 for outcome in group if outcome.kind == "equal"]))
        print(f"{name:14}", *(f"{cell:>12}" for cell in cells))
    print("\nhidden: steps that decide out of our sight. verified: equal steps that are also confirmed.")


def print_seeds(outcomes):
    print("\nSeeds that are not equal, with * where the decision is hidden:")
    for kind in KINDS[1:]:
        for task in TASKS:
            found = [
                outcome for outcome in outcomes if outcome.kind == kind and outcome.recipe["task"] == task
            ]
            if found:
                print(
                    f"{kind}, {task}:",
                    *(f"{outcome.seed}{'*' * outcome.recipe['hidden']}" for outcome in found),
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("range", nargs="*", type=int, default=[2000], help="a count, or a start and a stop")
    parser.add_argument("--show", nargs="+", type=int, metavar="SEED", help="describe these steps")
    parser.add_argument("--check", action="store_true", help="only check the modules, without the Recorder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_xai"):
        logging.getLogger(name).setLevel(logging.ERROR)
    seeds = range(*options.range)
    if options.show:
        for seed in options.show:
            check_generator(seed)
            print(run(seed), end="\n\n")
    elif options.check:
        for seed in seeds:
            check_generator(seed)
        print(f"All {len(seeds)} modules log their true metric.")
    else:
        start = time.perf_counter()
        outcomes = [run(seed) for seed in seeds]
        print_shares(outcomes)
        print_seeds(outcomes)
        print(f"\n{(time.perf_counter() - start) / len(seeds) * 1000:.0f} ms per step")
        sys.exit(any(outcome.kind in FAILURES for outcome in outcomes))


if __name__ == "__main__":
    main()
