"""The peer for policies: fitted Q-iteration with scikit-learn's histogram boosting, at its defaults."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from nested_q.envs import GeneratedProblem


class BoostedFQI:
    """One iteration for each step. The group, the time and each action's indicator are columns."""

    def __init__(self, problem: GeneratedProblem, log: pd.DataFrame, gamma: float = 1.0) -> None:
        self._problem, roles = problem, problem.roles
        self._offers = list((roles["available"] or {}).values())
        labels = log[roles["action"]].itertuples(index=False, name=None)
        actions = np.array([problem.actions.index(one if len(one) > 1 else one[0]) for one in labels])
        has_next = log["episode"].duplicated(keep="last").to_numpy()
        is_usable = has_next | log.get("terminal", True)
        inputs, targets = self._inputs(log, actions), log["reward"].to_numpy()
        for left in reversed(range(problem.horizon)):
            self._trees = HistGradientBoostingRegressor(random_state=0)
            self._trees.fit(inputs[is_usable], targets[is_usable])
            if left:
                targets = log["reward"].to_numpy() + gamma * has_next * np.roll(self._q(log).max(1), -1)

    def _inputs(self, frame: pd.DataFrame, actions: np.ndarray) -> np.ndarray:
        columns = frame[[*self._problem.state, "time"]].to_numpy(float)
        return np.c_[columns, frame["group"] == "foreground", np.eye(len(self._problem.actions))[actions]]

    def _q(self, frame: pd.DataFrame) -> np.ndarray:
        each = [np.full(len(frame), action) for action in range(len(self._problem.actions))]
        q = np.column_stack([self._trees.predict(self._inputs(frame, actions)) for actions in each])
        return np.where(frame[self._offers], q, -np.inf) if self._offers else q

    def predict(self, frame: pd.DataFrame) -> list:
        return [self._problem.actions[action] for action in self._q(frame).argmax(1)]
