"""Runs the soak once for each seed, and prints the figures."""

import argparse
import logging
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpuherd.cli.output import print_table
from gpuherd.lab.lab import why_no_kubelets
from soak.run import Options, Outcome, soak
from soak.schedule import KINDS, NODES, storm


def report(outcomes: Sequence[Outcome]) -> list[str]:
    """Prints the figures, and returns what the runs have left unproved."""
    made = Counter(injected.fault.kind for outcome in outcomes for injected in outcome.record.injected_faults)
    effects = sum((outcome.effects for outcome in outcomes), Counter[str]())
    rows = [(kind, made[kind], effects[kind]) for kind in KINDS]
    print_table([("FAULT", "MADE", "TOOK EFFECT"), *rows, ("all", made.total(), effects.total())])
    print()
    ran = sum((outcome.ran for outcome in outcomes), Counter[str]())
    evicted = sum((outcome.evicted for outcome in outcomes), Counter[str]())
    pods = [pod for outcome in outcomes for pod in outcome.record.pods.values()]
    rejected = Counter(pod.node for pod in pods if pod.rejected < math.inf)
    counts = [(node, ran[node], evicted[node], rejected[node]) for node in NODES]
    print_table([("POOL", "PODS RAN", "EVICTED", "REJECTED"), *counts])
    return [
        *(f"no {kind} took effect" for kind in KINDS if not effects[kind]),
        *(f"no pod was evicted in the pool {node}" for node in NODES if not evicted[node]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3, 4])
    parser.add_argument("--faults", type=int, default=500, help="for each seed")
    parser.add_argument("--logs", type=Path, help="a directory for the logs; by default a new one")
    arguments = parser.parse_args()
    if reason := why_no_kubelets():
        parser.error(f"it needs kubelets: {reason}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    directory = arguments.logs or Path(tempfile.mkdtemp(prefix="gpuherd-soak-"))
    outcomes, failures = [], []
    for seed in arguments.seeds:
        logging.info("seed %d, with its logs in %s", seed, logs := directory / str(seed))
        outcomes.append(outcome := soak(storm(seed, arguments.faults), logs, Options()))
        for rule, message in outcome.violations:
            failures.append(f"seed {seed} broke the rule `{rule}`: {message}")
            logging.error("%s", failures[-1])
    failures += report(outcomes)
    print("", *failures or ["Every rule held."], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
