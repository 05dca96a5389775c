"""learn_offline.py CQL|BCQ ARRAYS GAMMA SEED: one of d3rlpy's discrete learners, with its defaults and
10,000 steps. Prints its CPU time, and its actions at the arrays' `queries`."""

import json
import sys
import time

import d3rlpy
import numpy as np


def main(name, path, gamma, seed):
    answers, sys.stdout = sys.stdout, sys.stderr
    d3rlpy.seed(int(seed))
    arrays = dict(np.load(path))
    queries = arrays.pop("queries")
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    for steps in (2, 10_000):  # Imports are not timed, on either side.
        start, silent = time.process_time(), d3rlpy.logging.NoopAdapterFactory()
        learner = getattr(d3rlpy.algos, f"Discrete{name}Config")(gamma=float(gamma)).create()
        learner.fit(dataset, steps, steps, logger_adapter=silent, show_progress=False)
    seconds = time.process_time() - start
    print(json.dumps({"seconds": seconds, "actions": learner.predict(queries).tolist()}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
