"""Play many random histories: ``python -m tests.lifecycle.histories 2000``."""

import argparse
import gc
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.lifecycle.front_ends import FRONT_ENDS
from tests.lifecycle.histories.history import History


def failures_among(seeds, front_end, folder):
    """Play each seed's history, and yield the seed and the error of each that fails."""
    for seed in seeds:
        try:
            History(front_end, seed, folder).play()
        except Exception as error:
            yield seed, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many histories to play on each front end")
    parser.add_argument("--first", type=int, default=0, help="the first history's seed")
    parser.add_argument("--front-end", choices=FRONT_ENDS, help="play on this one alone")
    parser.add_argument("--show", type=int, default=2, help="how many failures to print in full")
    args = parser.parse_args()
    gc.freeze()  # Or each collection would visit all that torch has imported.
    seeds, failures = range(args.first, args.first + args.count), 0
    for name in [args.front_end] if args.front_end else FRONT_ENDS:
        start, failed = time.perf_counter(), 0
        with tempfile.TemporaryDirectory() as folder:
            for seed, error in failures_among(seeds, FRONT_ENDS[name], Path(folder)):
                failed += 1
                if failed <= args.show:
                    traceback.print_exception(error, file=sys.stdout)
                print(f"{name}, seed {seed}: {error!r:.150}")
        seconds = time.perf_counter() - start
        print(f"{name}: {args.count - failed} of {args.count} passed, in {seconds:.0f} s")
        failures += failed
    gc.unfreeze()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
