"""time_cql.py ARRAYS SEED: the CPU time of d3rlpy's discrete CQL, with its defaults and 10,000 steps."""

import json
import sys
import time

import d3rlpy
import numpy as np


def main(path, seed):
    answers, sys.stdout = sys.stdout, sys.stderr
    d3rlpy.seed(int(seed))
    dataset = d3rlpy.dataset.MDPDataset(**np.load(path))
    for steps in (2, 10_000):  # Imports are not timed, on either side.
        start, silent = time.process_time(), d3rlpy.logging.NoopAdapterFactory()
        learner = d3rlpy.algos.DiscreteCQLConfig().create()
        learner.fit(dataset, steps, steps, logger_adapter=silent, show_progress=False)
    print(json.dumps({"seconds": time.process_time() - start}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
