"""Bayesian neural networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ._blocks import from_blocks, in_spans, to_blocks
from ._checks import require_choice, require_counts
from ._gaussian.regression import (
    MarginalLikelihood,
    RandomizeThenOptimize,
    Regression,
    regression_memory,
    with_intercept,
)
from ._gaussian.scales import BLOCKS, ScaleModel
from ._networks import ACTIVATIONS, Network, Trainer
from ._resampling import location_and_scale
from .base import Approximator, Design, Size

_MIN_CURVATURE = 0.01
"""Of the logit link, as at a share of 1%. Set by hand."""
_MAX_LOGIT_STEP = 2.0
"""A Newton step's trust region. Set by hand."""
_SCALING_ROWS = 2**14
"""Enough to know a mean within a percent of a standard deviation."""


class BayesianNeural(Approximator):
    """Pyro networks for g_s and each g_k, with normal priors on the weights.

    A few bodies are trained, each on its own Bayesian bootstrap of the rows. Each carries many
    draws of the last layer, whose posterior is Gaussian given learned scales. Where the targets
    have known bounds, the output passes through a logit link and is fitted by cross-entropy.

    Args:
        hidden: Widths of the shared network's hidden layers.
        group_hidden: Widths of each group network's hidden layers.
        activation: "tanh", "relu" or "silu".
        bodies: Independently trained sets of hidden layers.
        steps: Adam steps each time that the bodies are trained.
        batch_size: Rows per step.
        learning_rate: Adam's peak step, on weights whose prior is standard normal.

    References:
        Snoek et al. (2015), Scalable Bayesian optimization using deep neural networks, ICML.
        Osband et al. (2016), Deep exploration via bootstrapped DQN, NeurIPS.
    """

    method = "neural ensemble with last-layer posterior"
    tunings = 4
    takes_float32 = True
    memory_settings = ("bodies", "hidden")

    def __init__(
        self,
        hidden: Sequence[int] = (32, 32),
        group_hidden: Sequence[int] = (16,),
        *,
        activation: str = "tanh",
        bodies: int = 4,
        steps: int = 200,
        batch_size: int = 256,
        learning_rate: float = 0.05,
    ) -> None:
        self.hidden = hidden
        self.group_hidden = group_hidden
        self.activation = activation
        self.bodies = bodies
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate

    def _check_settings(self) -> None:
        require_choice("activation", self.activation, tuple(ACTIVATIONS))
        require_counts(bodies=self.bodies, steps=self.steps, batch_size=self.batch_size)
        for name, widths in (("hidden", self.hidden), ("group_hidden", self.group_hidden)):
            if not isinstance(widths, list | tuple) or not widths:
                raise ValueError(f"{name} must list at least one layer width, such as (32,), not {widths!r}.")
            require_counts(**{f"{name}[{index}]": width for index, width in enumerate(widths)})
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be positive, not {self.learning_rate!r}.")

    def memory(self, size: Size) -> float:
        self._check_settings()
        return self.bodies * regression_memory(size, 1 + size.inputs + self.hidden[-1], BLOCKS // 2)

    def _make_networks(self, n_inputs: int, n_actions: int, n_components: int) -> None:
        self._networks = [
            Network(n_inputs, self.group_hidden if component else self.hidden, n_actions, self.activation)
            for component in range(n_components)
        ]

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        self._check_settings()
        sizes = (design.inputs.shape[1], design.n_actions, design.n_components)
        self._make_networks(*sizes)
        self._state = {"sizes": design.tensor([design.n_draws, *sizes]).long()}
        self._n_draws = design.n_draws
        if design.bounds is not None:
            self._state["bounds"] = design.tensor(design.bounds)
        weights = [design.tensor(net.initial_weights(self.bodies, rng)).float() for net in self._networks]
        self._state |= {f"body_{component}": own for component, own in enumerate(weights)}
        self._mode = ScaleModel(design).start()
        self.resume(design, rng)

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng = design, rng
        weights = [self._state[f"body_{component}"] for component in range(design.n_components)]
        _, cluster = np.unique(design.clusters, return_inverse=True)
        bootstrap = design.tensor(rng.exponential(size=(self.bodies, cluster.max() + 1))[:, cluster])
        self._trainer = Trainer(design, self._networks, weights, bootstrap * design.weights, rng)

    def _hidden_weights(self, component: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return self._state[f"body_{component}"].to(dtype)

    def _reader(
        self, component: int, dtype: torch.dtype = torch.float64
    ) -> Callable[[Tensor], dict[int, Tensor]]:
        """What the last layers of g_s and of this component read: the inputs, the shared body, and their own.

        The weights' prior prunes weak effects from a body, and the last layer must still allow for them.
        """
        layers = {c: self._networks[c].layers(self._hidden_weights(c, dtype)) for c in sorted({0, component})}

        def read(inputs: Tensor) -> dict[int, Tensor]:
            hidden, by_component = inputs.expand(self.bodies, -1, -1) / inputs.shape[1] ** 0.5, {}
            for c, own in layers.items():
                hidden = by_component[c] = torch.cat([hidden, self._networks[c].hidden(own, inputs)], dim=2)
            return by_component

        return read

    def _features(self, hidden: Tensor, component: int) -> Tensor:
        mean, gain = (self._state[f"{name}_{component}"].to(hidden.dtype) for name in ("mean", "gain"))
        return with_intercept((hidden - mean).mul_(gain))

    def _training_features(self, component: int) -> Tensor:
        inputs, precision = self._design.inputs[self._design.rows(component)], self._design.precision
        hidden = self._reader(component)(inputs[:: 1 + len(inputs) // _SCALING_ROWS])[component]
        mean = hidden.mean(1, keepdim=True)
        variance = (hidden - mean).square().sum(2, keepdim=True).mean(1, keepdim=True)
        self._state[f"mean_{component}"], self._state[f"gain_{component}"] = mean, (variance + 1e-4).rsqrt()
        read, width = self._reader(component, precision), self.bodies * hidden.shape[2]
        return in_spans(
            lambda rows: self._features(read(rows.to(precision))[component], component),
            inputs,
            width,
            precision,
        )

    def _shares(self, targets: Tensor) -> Tensor:
        low, high = self._state["bounds"]
        return ((targets - low) / (high - low)).clamp(0, 1)

    def _trained_logits(self) -> Tensor:
        design = self._design
        logits = design.inputs.new_zeros(self.bodies, len(design.inputs), design.n_actions)
        for component, network in enumerate(self._networks):
            rows, output = design.rows(component), partial(network, self._hidden_weights(component))
            logits[:, rows] += in_spans(
                output, design.inputs[rows], self.bodies * max(self.hidden), logits.dtype
            )
        return logits.gather(2, design.actions.expand(self.bodies, -1)[:, :, None]).squeeze(2)

    def tune(self, targets: Tensor, final: bool) -> None:
        design = self._design
        if design.bounds is None:
            centre, unit = location_and_scale(design, targets)
            self._trainer.train((targets - centre) / unit, self.steps, self.batch_size, self.learning_rate)
            working, curvature = targets.expand(self.bodies, -1), targets.new_ones(self.bodies, 1)
        else:
            # Linearize the link about each body's own fit, as in iteratively reweighted least squares.
            shares = self._shares(targets)
            self._trainer.train(shares, self.steps, self.batch_size, self.learning_rate)
            logits = self._trained_logits()
            curvature = (logits.sigmoid() * (1 - logits.sigmoid())).clamp_min(_MIN_CURVATURE)
            working = logits + (shares - logits.sigmoid()) / curvature
            self._curvature = curvature[:, None].to(design.precision)

        self._solvers: list[RandomizeThenOptimize] = []  # Frees the old features before new ones are made.
        features = [self._training_features(component) for component in range(design.n_components)]
        noise, twicing = (to_blocks(values, self.bodies) for values in (design.noise, design.twicing))
        for member in range(self.bodies):
            weights = design.weights * curvature[member] / curvature[member].mean()
            own = replace(design, weights=weights, noise=noise[member], twicing=twicing[member])
            regression = Regression(own, [f[member] for f in features])
            self._solvers.append(self._last_layer(member, regression, working[member], final))
        self._store([solver.solve(z[None]) for solver, z in zip(self._solvers, working, strict=True)])

    def _last_layer(
        self, member: int, regression: Regression, targets: Tensor, final: bool
    ) -> RandomizeThenOptimize:
        model = ScaleModel(regression.design)
        centre, unit = location_and_scale(regression.design, targets)
        likelihood = MarginalLikelihood(regression, (targets - centre) / unit)
        if final or member == 0:
            self._mode = model.mode(likelihood, self._mode, steps=16)
        points = model.sample(likelihood, self._mode, BLOCKS // 2 if final else 1, self._rng)
        return RandomizeThenOptimize(regression, model.scales(points, unit), targets, self._rng, robust=True)

    def _store(self, by_member: Sequence[Sequence[Tensor]]) -> None:
        for component, layers in enumerate(zip(*by_member, strict=True)):
            self._state[f"last_{component}"] = torch.stack(layers)

    def refit(self, targets: Tensor) -> None:
        blocks = to_blocks(targets, self.bodies)
        if self._design.bounds is None:
            self._store([solver.solve(block) for solver, block in zip(self._solvers, blocks, strict=True)])
        else:
            self._store(
                [self._newton_step(member, self._shares(block)) for member, block in enumerate(blocks)]
            )

    def _newton_step(self, member: int, shares: Tensor) -> list[Tensor]:
        """One step on the cross-entropy with the cached curvature, damped where that is out of date."""
        solver, curvature = self._solvers[member], self._curvature[member]
        old = [self._state[f"last_{component}"][member] for component in range(self._design.n_components)]
        logits = solver.regression.fitted(old)
        fitted = logits.sigmoid()
        new = solver.solve(logits + (shares - fitted) / curvature)
        squared_move = (solver.regression.fitted(new) - logits).square() + 1e-30
        stiffness = (fitted * (1 - fitted) * squared_move).sum(1) / (curvature * squared_move).sum(1)
        step = 1 / torch.maximum(stiffness, squared_move.amax(1).sqrt() / _MAX_LOGIT_STEP).clamp_min(1)
        return [torch.lerp(a, b, step[:, None, None].double()) for a, b in zip(old, new, strict=True)]

    def _bind_hidden(self, hidden: dict[int, Tensor], component: int) -> Callable[[], Tensor]:
        linked = "bounds" in self._state
        features = {c: self._features(hidden[c], c) for c in (hidden if linked else [component])}

        def output(c: int) -> Tensor:
            layer = self._state[f"last_{c}"].to(features[c].dtype)
            values = torch.bmm(layer.flatten(1, 2), features[c].mT).unflatten(1, layer.shape[1:3])
            return from_blocks(values, self._n_draws).transpose(1, 2)

        def through_link() -> Tensor:
            low, high = self._state["bounds"]
            shared = output(0)
            if component == 0:
                return low + (high - low) * shared.sigmoid()
            return (high - low) * ((shared + output(component)).sigmoid() - shared.sigmoid())

        return through_link if linked else lambda: output(component)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        return self._bind_hidden(self._reader(component, inputs.dtype)(inputs), component)

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        read = self._reader(component)
        return lambda inputs: self._bind_hidden(read(inputs), component)().mean(0)

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._state)

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        self._n_draws, *sizes = state["sizes"].tolist()
        self._make_networks(*sizes)
