"""learn_cartpole.py LEARNER ARRAYS SEED: times one fit, then answers states with actions."""

import json
import sys
import time
import warnings

import numpy as np

GAMMA, ITERATIONS = 0.98, 50
"""mushroom-rl's settings, which nested-q takes too. d3rlpy keeps its defaults."""


def with_group(states, groups):
    return np.c_[states, np.broadcast_to(groups, len(states))].astype(np.float32)


def d3rlpy_nfq(log, seed, is_warm_up):
    import d3rlpy

    d3rlpy.seed(seed)
    states = with_group(log["states"], log["groups"])
    dataset = d3rlpy.dataset.MDPDataset(states, log["actions"], log["rewards"], log["terminals"])
    learner, steps = d3rlpy.algos.NFQConfig().create(), 2 if is_warm_up else 10_000
    silent = d3rlpy.logging.NoopAdapterFactory()
    learner.fit(dataset, steps, steps, logger_adapter=silent, show_progress=False)
    return lambda states, group: learner.predict(with_group(states, group))


def mushroom_fqi(log, seed, is_warm_up):
    from mushroom_rl.algorithms.value import FQI
    from mushroom_rl.core import MDPInfo
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils.spaces import Box, Discrete
    from sklearn.ensemble import ExtraTreesRegressor

    states, following = (with_group(log[name], log["groups"]) for name in ("states", "next_states"))
    shape = states.shape[1:]
    trees = {"n_estimators": 50, "min_samples_split": 5, "min_samples_leaf": 2, "n_jobs": -1}
    learner = FQI(
        MDPInfo(Box(-np.inf, np.inf, shape), Discrete(2), GAMMA, 1000),
        EpsGreedy(0.0),
        ExtraTreesRegressor,
        n_iterations=1 if is_warm_up else ITERATIONS,
        approximator_params={"input_shape": shape, "n_actions": 2, "random_state": seed, **trees},
        quiet=True,
    )
    ended = log["terminals"]
    learner.fit(
        list(zip(states, log["actions"][:, None], log["rewards"], following, ended, ended, strict=True))
    )
    return lambda states, group: learner.approximator.predict(with_group(states, group)).argmax(1)


def nested_q(name, log, seed, is_warm_up):
    import nested_q as nq
    from nested_q._utils.classes import approximator

    limit = 1 if is_warm_up else ITERATIONS
    model = nq.NFQI(approximator(name), gamma=GAMMA, q_range=(-1, 0), draws=100, max_iter=limit, seed=seed)
    return model.set_params(device="cpu").fit(nq.Transitions.from_arrays(**log, background=0)).predict


def main(learner, path, seed):
    answers, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("ignore")
    log = dict(np.load(path))
    peers = {"d3rlpy": d3rlpy_nfq, "mushroom-rl": mushroom_fqi}
    fit = peers.get(learner, lambda *arguments: nested_q(learner, *arguments))
    fit(log, int(seed), True)  # Imports are not timed, on either side.
    wall, cpu = time.perf_counter(), time.process_time()
    policy = fit(log, int(seed), False)
    times = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}
    print(json.dumps(times), file=answers, flush=True)
    for line in sys.stdin:
        states, group = json.loads(line)
        print(json.dumps(policy(np.array(states), group).tolist()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
