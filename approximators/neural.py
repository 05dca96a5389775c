"""Bayesian neural networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor, nn

from ._blocks import from_blocks, in_spans, per_draw, to_blocks
from ._checks import require_choice, require_counts
from ._gaussian import inference
from ._gaussian.cholesky import Scales
from ._gaussian.description import describe_priors, scales_alone
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import Priors, ScalePrior
from ._gaussian.regression import Regression, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize, prior_coefficients
from ._gaussian.tuning import ScaleTuner, affordable_samples, standardized
from ._given_network import GivenNetwork
from ._modules import copy_module
from ._networks import ACTIVATIONS, Network, Trainer, heads
from ._sharing import impersonal
from .base import Approximator, Design, Parameter, Size

_HIDDEN = (32, 32)
_WAVES, _WAVE_VARIANCE, _WAVE_FREQUENCY = 16, 2.0, 1.5
"""Random Fourier features for each last layer: how many, their variance beside the inputs' 1, and their
radians per standard deviation. Set on `interactions`. With more inputs than waves they miss what matters."""
_SCALE_SAMPLES = 4
"""For each body. Set by hand."""
_SCALING_ROWS = 2**14
"""Enough to know a mean within a percent of a standard deviation."""


class BayesianNeural(Approximator):
    """Pyro networks for g_s and for the g_k, with normal priors on the weights.

    A few bodies are trained, each on its own Bayesian bootstrap of the rows. Each carries many
    draws of the last layer, whose posterior is Gaussian given learned scales.

    Args:
        hidden: Widths of the shared network's hidden layers.
        group_hidden: Widths of the hidden layers that the foreground groups have in common.
        network: A torch module in the place of `hidden`, from (row, input) to (row, feature). It reads the
            state's columns in order, standardized, with indicators in the place of a category; a lazy
            first layer finds their number. Each body is a copy whose weights and biases are drawn anew
            from the prior, but for those with `requires_grad=False`: freeze what is pretrained. It runs in
            evaluation mode, so dropout is off and a batch norm keeps its running statistics.
        priors: Of the last layer: Pyro distributions for any of "group_scale", "shared_scale" and "noise", in
            the reward's units, and for "noise_ratio".
        activation: "tanh", "relu" or "silu", for `hidden` and `group_hidden`.
        bodies: Independently trained sets of hidden layers.
        steps: Adam steps when the bodies are first and last trained. In between, they take half as many.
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

    @property
    def takes_more_inputs(self) -> bool:  # type: ignore[override]
        return self.network is None

    def __init__(
        self,
        hidden: Sequence[int] = _HIDDEN,
        group_hidden: Sequence[int] = (16,),
        *,
        network: nn.Module | None = None,
        priors: Priors | None = None,
        activation: str = "tanh",
        bodies: int = 4,
        steps: int = 200,
        batch_size: int = 256,
        learning_rate: float = 0.05,
    ) -> None:
        self.hidden = hidden
        self.group_hidden = group_hidden
        self.network = network
        self.priors = priors
        self.activation = activation
        self.bodies = bodies
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate

    def __sklearn_clone__(self) -> BayesianNeural:
        settings: dict[str, Any] = {
            name: copy_module(value) if isinstance(value, nn.Module) else clone(value, safe=False)
            for name, value in self.get_params(deep=False).items()
        }
        return type(self)(**settings)

    def _check_settings(self) -> None:
        require_choice("activation", self.activation, tuple(ACTIVATIONS))
        require_counts(bodies=self.bodies, steps=self.steps, batch_size=self.batch_size)
        for name, widths in (("hidden", self.hidden), ("group_hidden", self.group_hidden)):
            if not isinstance(widths, list | tuple) or not widths:
                raise ValueError(f"{name} must list at least one layer width, such as (32,), not {widths!r}.")
            require_counts(**{f"{name}[{index}]": width for index, width in enumerate(widths)})
        if not isinstance(self.network, nn.Module | None):
            raise ValueError(f"network must be None or an instance of torch.nn.Module, not {self.network!r}.")
        if self.network is not None and tuple(self.hidden) != _HIDDEN:
            raise ValueError("network takes the place of hidden, so give only one of them.")
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be positive, not {self.learning_rate!r}.")

    def memory(self, size: Size) -> float:
        self._check_settings()
        member = size._replace(draws=size.draws // self.bodies)
        width = self.hidden[-1]
        if self.network is not None:
            width = GivenNetwork(self.network, size.inputs, 1, torch.device("cpu")).width
        return self.bodies * regression_memory(member, 1 + size.inputs + width, effort=1 / self.bodies)

    def describe(self) -> dict[str, dict[str, str]]:
        body = f"network{tuple(self.hidden)}" if self.network is None else type(self.network).__name__
        terms = f"1 + state + {body} + group_network{tuple(self.group_hidden)}"
        priors = describe_priors(self.priors) | {"hidden weights": "Normal(0, 1), divided by √(fan-in)"}
        return {"Terms": {"shared, by action, by group": terms}, "Priors": priors}

    def _make_networks(self, n_inputs: int, n_outputs: Sequence[int]) -> None:
        self._networks: list[Any] = [
            Network(n_inputs, self.group_hidden if number else self.hidden, outputs, self.activation)
            for number, outputs in enumerate(n_outputs)
        ]
        if self.network is not None:
            number, device = int(self._state["given"]), self._state["given"].device
            self._networks[number] = GivenNetwork(self.network, n_inputs, n_outputs[number], device)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        self._check_settings()
        n_inputs, n_heads = design.inputs.shape[1], heads(design).shape[1]
        n_outputs = [n_heads, n_heads * (design.n_components - 1)][: design.n_components]
        self._state = {"shape": design.tensor([design.n_draws, n_inputs, *n_outputs]).long()}
        if self.network is not None:
            # Where g_s is frozen, only the groups' network is trained.
            self._state["given"] = design.tensor(0 if design.shared else 1).long()
        self._make_networks(n_inputs, n_outputs)
        self._n_draws = design.n_draws
        weights = [design.tensor(net.initial_weights(self.bodies, rng)).float() for net in self._networks]
        self._state |= {f"body_{number}": own for number, own in enumerate(weights)}
        if n_inputs <= _WAVES and self.network is None:
            frequencies = rng.normal(0, _WAVE_FREQUENCY / n_inputs**0.5, (self.bodies, n_inputs, _WAVES))
            self._state["frequencies"] = design.tensor(frequencies)
            self._state["amplitude"] = design.tensor((_WAVE_VARIANCE / _WAVES) ** 0.5)
        self._tuner = ScaleTuner(self.priors)
        self.resume(design, rng)

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng = design, rng
        weights = [self._hidden_weights(number, torch.float32) for number in range(len(self._networks))]
        _, cluster = np.unique(design.clusters, return_inverse=True)
        bootstrap = design.tensor(rng.exponential(size=(self.bodies, cluster.max() + 1))[:, cluster])
        self._trainer = Trainer(design, self._networks, weights, bootstrap * design.weights, rng)

    def _hidden_weights(self, number: int, dtype: torch.dtype) -> Tensor:
        return self._state[f"body_{number}"].to(dtype)

    def _reader(self, dtype: torch.dtype = torch.float64) -> Callable[[Tensor], Tensor]:
        """What a last layer reads: the inputs, both networks' hidden units, and waves.

        The weights' prior prunes weak effects from a network, straight or curved, and the last layer must
        still allow for them.
        """
        layers = [net.layers(self._hidden_weights(n, dtype)) for n, net in enumerate(self._networks)]

        def read(inputs: Tensor) -> Tensor:
            hidden = [net.hidden(own, inputs) for net, own in zip(self._networks, layers, strict=True)]
            if "frequencies" in self._state:
                angles = inputs @ self._state["frequencies"].to(dtype)
                hidden.append(torch.cat([angles.cos(), angles.sin()], dim=2) * self._state["amplitude"])
            return torch.cat([inputs.expand(self.bodies, -1, -1) / inputs.shape[1] ** 0.5, *hidden], dim=2)

        return read

    def _featurizer(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """From inputs to (member, state, feature)."""
        read = self._reader(dtype)
        mean, inverse_scale = (self._state[name].to(dtype) for name in ("mean", "gain"))
        return lambda inputs: with_intercept((read(inputs.to(dtype)) - mean).mul_(inverse_scale))

    def _training_features(self) -> Tensor:
        inputs, precision = self._design.inputs, self._design.precision
        rows = slice(None, None, 1 + len(inputs) // _SCALING_ROWS)
        sample = impersonal(inputs[rows].cpu().numpy(), self._design.subjects[rows])
        hidden = self._reader()(self._design.tensor(sample))
        mean = hidden.mean(1, keepdim=True)
        variance = (hidden - mean).square().sum(2, keepdim=True).mean(1, keepdim=True)
        self._state["mean"], self._state["gain"] = mean, (variance + 1e-4).rsqrt()
        return in_spans(self._featurizer(precision), inputs, self.bodies * hidden.shape[2], precision)

    def tune(self, targets: Tensor, final: bool) -> None:
        design = self._design
        steps = self.steps if final or "last_0" not in self._state else -(-self.steps // 2)
        self._trainer.train(standardized(design, targets)[0], steps, self.batch_size, self.learning_rate)
        self._has_modes = True
        self._solvers: list[RandomizeThenOptimize] = []  # Frees the old features before new ones are made.
        by_member = []
        for member, regression in enumerate(self._regressions()):
            prior, scales = self._scales(member, regression, targets, final)
            self._solvers.append(
                RandomizeThenOptimize(
                    regression, scales, targets, self._rng, robust=True, pooling=prior.pooling
                )
            )
            parts = scales.prior, prior.noise_by_component(scales)
            by_member.append([per_draw(part, regression.design.n_draws) for part in parts])
        self._state["action_parts"] = design.tensor(design.action_basis.codes).long()
        self._state["prior"], self._state["noise"] = (
            torch.cat(own)[: self._n_draws] for own in zip(*by_member, strict=True)
        )
        self._store([solver.solve(targets[None]) for solver in self._solvers])

    def _regressions(self) -> Iterator[Regression]:
        """Each body's, with its block of the draws."""
        design, features = self._design, self._training_features()
        noise, twicing = (to_blocks(values, self.bodies) for values in (design.noise, design.twicing))
        for member in range(self.bodies):
            own = replace(design, noise=noise[member], twicing=twicing[member])
            yield Regression(own, features[member], effort=1 / self.bodies)

    def _scales(
        self, member: int, regression: Regression, targets: Tensor, final: bool
    ) -> tuple[ScalePrior, Scales]:
        """Of one body's last layer."""
        design, tuner = regression.design, self._tuner
        standard, unit = standardized(design, targets)
        likelihood = MarginalLikelihood(regression, standard)
        if member == 0:
            tuner.pool(likelihood)
        if final or member == 0:
            self._has_modes &= tuner.search(design, unit, likelihood, final)
        samples = affordable_samples(regression, _SCALE_SAMPLES, _SCALE_SAMPLES) if final else 1
        prior = tuner.prior(design, unit)
        return prior, prior.scales(tuner.sample(likelihood, unit, samples, self._rng), unit)

    def draw_prior(self, targets: Tensor) -> None:
        """The bodies' initial weights are draws from their prior."""
        self._store(
            [
                prior_coefficients(
                    own, self._tuner.prior_scales(own.design, targets, self._rng), targets, self._rng
                )
                for own in self._regressions()
            ]
        )

    def cautions(self) -> list[str]:
        return inference.cautions(self._has_modes)

    def _store(self, by_member: Sequence[Tensor]) -> None:
        by_component = torch.stack([*by_member], dim=1)
        self._state |= {f"last_{component}": layers for component, layers in enumerate(by_component)}

    def refit(self, targets: Tensor) -> None:
        blocks = to_blocks(targets, self.bodies)
        self._store([solver.solve(block) for solver, block in zip(self._solvers, blocks, strict=True)])

    def _bind_features(self, features: Tensor, component: int) -> Callable[[], Tensor]:
        def output() -> Tensor:
            layer = self._state[f"last_{component}"].to(features.dtype)
            values = torch.bmm(layer.flatten(1, 2), features.mT).unflatten(1, layer.shape[1:3])
            return from_blocks(values, self._n_draws).transpose(1, 2)

        return output

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        return self._bind_features(self._featurizer(inputs.dtype)(inputs), component)

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        def fitted() -> Tensor:
            layers = torch.stack([self._state[f"last_{one}"] for one in range(design.n_components)], dim=1)
            parts = [solver.regression.fitted(own) for solver, own in zip(self._solvers, layers, strict=True)]
            return torch.cat(parts)[: self._n_draws]

        return fitted

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        featurize = self._featurizer(torch.float64)
        return lambda inputs: self._bind_features(featurize(inputs), component)().mean(0)

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        return scales_alone(self._state, self._n_draws, groups)

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._state)

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        self._n_draws, n_inputs, *n_outputs = state["shape"].tolist()
        self._make_networks(n_inputs, n_outputs)
