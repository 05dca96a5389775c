"""scope-rl's side of benchmarks.ope_speed."""

import json
import sys
import time

import numpy as np
from scope_rl.ope.discrete import DoublyRobust, PerDecisionImportanceSampling

path, replicates, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
arrays = np.load(path)
given = {
    "step_per_trajectory": arrays["steps"].item(),
    "gamma": arrays["gamma"].item(),
    "action": arrays["actions"],
    "reward": arrays["rewards"],
    "pscore": arrays["propensities"],
    "evaluation_policy_action_dist": arrays["policy"],
    "state_action_value_prediction": arrays["q"],
}
results = {}
for name, estimator in (("pdis", PerDecisionImportanceSampling()), ("dr", DoublyRobust())):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        interval = estimator.estimate_interval(
            **given, alpha=0.1, n_bootstrap_samples=replicates, random_state=0
        )
        times.append(time.perf_counter() - start)
    _, lower, upper = interval.values()
    value = estimator.estimate_policy_value(**given)
    results[name] = {"seconds": np.median(times), "value": value, "lower": lower, "upper": upper}
print(json.dumps(results))
