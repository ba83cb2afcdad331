"""The soak test at full size: python -m tests.soak [PHASE ...] [--seed N] [--faults N]"""

import argparse
import asyncio
import time

from tests.soak import abandonment, company, delivery, greed, stalls


def run(phase, work):
    began = time.monotonic()
    figures = asyncio.run(asyncio.wait_for(work, 1800))
    print(f"{phase.__doc__} ({time.monotonic() - began:.0f} s)")
    print(*(f"  {name}: {value}" for name, value in sorted(figures.items())), sep="\n", flush=True)
    return phase.complaints(figures)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("phases", nargs="*", help="delivery, abandonment, greed, stalls or company; by default all")
parser.add_argument("--seed", type=int, default=1, help="decides where clients cut their streams, and the faults")
parser.add_argument("--faults", type=int, default=200, help="how many stalls and outages")
parser.add_argument("--workers", type=int, default=6, help="how many workers have a fault at once")
options = parser.parse_args()
phases = {
    "delivery": lambda: run(delivery, delivery.deliver(seed=options.seed, clients=200, each=500, restarts=9)),
    "abandonment": lambda: run(abandonment, abandonment.leave_behind(sessions=20_000, warm_up=2000, idle=5)),
    "greed": lambda: run(greed, greed.share_a_worker(seconds=60)),
    "stalls": lambda: run(stalls, stalls.disturb(seed=options.seed, faults=options.faults, workers=options.workers)),
    "company": lambda: run(company, company.work_through_reloads(users=50, reloads=6)),
}
if unknown := set(options.phases) - phases.keys():
    parser.error(f"no such phase: {', '.join(unknown)}")
print(f"Seed {options.seed}")
complaints = [complaint for name in options.phases or phases for complaint in phases[name]()]
if complaints:
    raise SystemExit(f"Failed: {'; '.join(complaints)}")
print("Passed")
