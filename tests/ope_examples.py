"""A process with two states, an end and three steps, small enough to list every episode of."""

import itertools

import numpy as np

import nested_q as nq
from nested_q.ope._log import within
from nested_q.ope._policies import query_log

GAMMA, HORIZON, END, VALUE = 0.9, 3, 2, 1.00846592
START = np.array([0.6, 0.4])
MOVES = np.array([[[0.6, 0.3, 0.1], [0.1, 0.6, 0.3]], [[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]])
REWARDS = np.array([[1.0, 0.0], [-1.0, 2.0]])
BEHAVIOR = np.array([[0.5, 0.5], [0.7, 0.3]])
POLICY = np.array([[0.2, 0.8], [0.4, 0.6]])
ROUGH_Q = np.array([[1.0, 2.0], [0.0, 3.0]])
ROUGH_POTENTIAL = np.array([2.0, 1.0])

THREE_EPISODES = [((0, 1, 2), (1, 1)), ((1, 0, 1, 1), (0, 0, 1)), ((0, 2), (0,))]
"""Each is (states, actions)."""


def lookup(table):
    return lambda states, groups: table[states[:, 0].astype(int)]


def every_episode():
    """And each one's probability under the logging policy."""
    episodes, probabilities = [], []
    for length in range(1, HORIZON + 1):
        for *states, last in itertools.product(
            *[range(2)] * length, range(3) if length == HORIZON else [END]
        ):
            for actions in itertools.product(range(2), repeat=length):
                episodes.append(((*states, last), actions))
                steps = BEHAVIOR[states, actions] * MOVES[states, actions, [*states[1:], last]]
                probabilities.append(START[states[0]] * steps.prod())
    return episodes, np.array(probabilities)


def sample(n, seed=0):
    episodes, probabilities = every_episode()
    return transitions(
        [episodes[i] for i in np.random.default_rng(seed).choice(len(episodes), n, p=probabilities)]
    )


def transitions(episodes, **options):
    rows = [(e, s[t], a[t], s[t + 1]) for e, (s, a) in enumerate(episodes) for t in range(len(a))]
    episode, state, action, following = np.array(rows).T
    return nq.Transitions.from_arrays(
        states=state,
        actions=action,
        rewards=REWARDS[state, action],
        next_states=following,
        terminals=following == END,
        episodes=episode,
        **options,
    )


def weighted(episodes):
    """The log, its episodes with their weights, and each row's state."""
    log = query_log(lookup(POLICY), within(transitions(episodes), HORIZON), HORIZON, GAMMA)
    states = log.data.states[:, 0].astype(int)
    return log, log.episodes(log.taken(BEHAVIOR[states])), states


def control(log, q):
    """From (row, action) values."""
    return log.control(log.taken(q), (q * log.policy).sum(1))


def true_q(horizon=HORIZON):
    """(step, state, action)"""
    by_step, values = [], np.zeros(3)
    for _ in range(horizon):
        by_step.insert(0, REWARDS + GAMMA * MOVES @ values)
        values = np.r_[(POLICY * by_step[0]).sum(1), 0]
    return np.array(by_step)
