"""Device placement. The meta device holds no numbers, so it checks whatever does not branch on one."""

import ast
from dataclasses import replace

import numpy as np
import ope_examples as ex
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.priors import LogNormalPrior
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK, ROOT, trial, trial_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nested_q as nq
from nested_q._fqi import resources
from nested_q._fqi.backups import Maximum
from nested_q.approximators import BayesianNeural, GaussianProcess, HierarchicalLinear
from nested_q.approximators._gaussian.cholesky import Tier
from nested_q.approximators._gaussian.regression import Cell
from nested_q.model import _checkpoint
from nested_q.model._estimator import fitted

every_class = pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
# The CPU twins keep these tests themselves in working order on machines without a GPU.
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
every_class_on_cuda = pytest.mark.parametrize(
    ("device", "name"), [("cpu", "linear"), *(pytest.param("cuda", n, marks=pytest.mark.cuda) for n in QUICK)]
)
META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA would, and meta kernels let pass: an operation on arrays from two devices."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        if operation is torch.ops.aten.equal.default:  # GPyTorch's shortcut for equal inputs.
            return False
        return operation(*args, **(kwargs or {}))


def on_meta(value):
    """A deep copy of the package's objects with every tensor moved."""
    if isinstance(value, torch.Tensor):
        return value.to(META)
    if isinstance(value, torch.nn.Module):
        return value.to(META)
    if isinstance(value, dict):
        return {key: on_meta(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(on_meta, value))
    if isinstance(value, Tier | Cell):
        return type(value)(*map(on_meta, value))
    if type(value).__module__.startswith("nested_q") and not isinstance(value, tuple):
        moved = object.__new__(type(value))
        vars(moved).update(on_meta(vars(value)))
        return moved
    return value


@every_class
@pytest.mark.parametrize("q_range", [None, (-5, 5)])
def test_an_iteration_stays_on_the_device(approximator, q_range):
    data, captured = trial(), []

    def capture(step):
        captured.append(replace(fitted(step.model).q, phases=list(fitted(step.model).q.phases)))
        return True

    nq.NFQI(approximator, draws=10, q_range=q_range, device="cpu").fit(data, callbacks=[capture])
    phase, live = captured[-1].phases[0]
    moved = on_meta(live)
    q = replace(captured[-1], phases=[(phase, moved)], device=META)
    with OneDevice(), torch.no_grad():
        moved.refit(torch.empty(10, data.usable.sum(), dtype=torch.float64, device=META))
        values = Maximum("debiased", 1)(
            q(data.states, data.groups), q.tensor(q.allowed(data.states, data.groups))
        )
    assert (values.device, values.shape) == (META, (10, len(data)))


FACTORIES = {
    "arange",
    "as_tensor",
    "empty",
    "eye",
    "from_numpy",
    "full",
    "linspace",
    "ones",
    "rand",
    "randn",
    "tensor",
    "zeros",
}


def test_the_source_names_a_device_for_every_tensor_and_leaves_it_before_numpy():
    """Tuning branches on numbers, so this reads the code instead."""
    paths = [p for folder in ("nested_q", "approximators") for p in (ROOT / folder).rglob("*.py")]
    checked = 0
    for path in set(paths) - {ROOT / "approximators" / "conformance.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                owner, where = ast.unparse(node.func.value), f"{path.name}:{node.lineno}"
                if owner == "torch" and node.func.attr in FACTORIES:
                    checked += 1
                    assert "device" in {keyword.arg for keyword in node.keywords}, where
                if node.func.attr == "numpy":
                    assert owner.endswith(".cpu()"), where
                if node.func.attr.startswith(("index_add", "scatter_add", "scatter_reduce")):
                    assert path.name == "_blocks.py", f"{where} adds in no fixed order on a GPU: use add_at"
    assert checked > 10


@pytest.mark.cuda
@every_class
@pytest.mark.parametrize("scheme", ["joint", "two-stage"])
def test_cuda_agrees_with_the_cpu_and_its_files_load_there(approximator, scheme, tmp_path):
    frame = trial_table(200)
    cpu, gpu = (
        nq.NFQI(approximator, gamma=0.5, scheme=scheme, device=d).fit(trial(frame)) for d in ("cpu", "cuda")
    )
    expected, found = cpu.posterior(frame), gpu.posterior(frame)
    assert np.mean(np.abs(found.mean - expected.mean) / expected.sd) < 0.3
    assert found.sd.mean() == pytest.approx(expected.sd.mean(), rel=0.15)
    gpu.save(tmp_path / "m.nq")
    assert_allclose(nq.load(tmp_path / "m.nq", device="cpu").posterior(frame).draws, found.draws, atol=1e-4)


def distance(found, expected):
    """Between two posteriors' means, in standard deviations."""
    return np.mean(np.abs(found.mean - expected.mean) / expected.sd)


@every_class_on_cuda
def test_single_precision_on_a_device_agrees_with_double_on_the_cpu(device, name, monkeypatch):
    frame, model = trial_table(200), nq.NFQI(QUICK[name], gamma=0.5, draws=64, device="cpu")
    expected = model.fit(trial(frame)).posterior(frame)
    monkeypatch.setattr(resources, "_FEWEST_FOR_SINGLE", 0)
    assert (
        resources.precision(QUICK["linear"], trial(frame), 64, 2, model.tol, torch.device(device))
        == torch.float32
    )
    found = model.set_params(device=device).fit(trial(frame)).posterior(frame)
    assert (model.converged_, fitted(model).q.device.type) == (True, device)
    assert distance(found, expected) < 0.4
    assert found.sd.mean() == pytest.approx(expected.sd.mean(), rel=0.2)


@on_each_device
def test_nuts_on_a_device_agrees_with_the_fast_route_and_leaves_its_generator_alone(device):
    frame, generator = trial_table(120), torch.cuda if device == "cuda" else torch
    state, nuts = generator.get_rng_state(), HierarchicalLinear(inference="nuts", samples=10, chains=1)
    found, expected = (
        nq.NFQI(approximator, gamma=0, device=own).fit(trial(frame, state="level")).posterior(frame)
        for approximator, own in ((nuts, device), (HierarchicalLinear(), "cpu"))
    )
    assert distance(found, expected) < 0.6
    assert torch.equal(generator.get_rng_state(), state)


@every_class_on_cuda
def test_fqe_on_a_device_matches_dynamic_programming(device, name):
    options = {"estimators": ["fqe", "wdr"], "approximator": QUICK[name], "draws": 16, "device": device}
    table = nq.ope.evaluate(ex.sample(1500), ex.lookup(ex.POLICY), ex.lookup(ex.BEHAVIOR), **options)
    assert_allclose(table["value"], ex.VALUE, atol=0.1)


def interrupted(model, path, monkeypatch):
    """Just after its first checkpoint."""
    write = _checkpoint.Checkpoint.write_if_due

    def write_and_stop(checkpoint, fitting):
        write(checkpoint, fitting)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_checkpoint.Checkpoint, "write_if_due", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            model.fit(trial(), checkpoint=path)


@every_class_on_cuda
def test_a_fit_on_a_device_resumes_to_the_same_result(device, name, tmp_path, monkeypatch):
    model, frame = nq.NFQI(QUICK[name], gamma=0.6, draws=32, device=device), trial_table()
    expected = model.fit(trial()).posterior(frame)
    interrupted(model, tmp_path / "work", monkeypatch)
    found = model.fit(trial(), checkpoint=tmp_path / "work").posterior(frame)
    assert_array_equal(found.draws, expected.draws)


COURSES = {
    **{name: {"approximator": approximator} for name, approximator in QUICK.items()},
    "factored": {"approximator": nq.FactoredModel(), "support": True, "rule_depth": 2},
    "simulated": {"approximator": QUICK["linear"], "dynamics": QUICK["linear"], "max_iter": 10},
    "stack": {
        "approximator": nq.Stack(
            {name: QUICK[name] for name in ("linear", "forest")}, {"linear": 1, "forest": 1}
        )
    },
    "a prior for each input": {
        "approximator": GaussianProcess(
            RBFKernel(ard_num_dims=4, lengthscale_prior=LogNormalPrior(torch.zeros(4), torch.ones(4))),
            inducing_points=16,
        )
    },
}


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@on_each_device
@pytest.mark.parametrize("settings", COURSES.values(), ids=COURSES)
def test_a_seed_gives_one_result_on_a_device(device, settings):
    model, frame = nq.NFQI(**settings, gamma=0.5, draws=32, device=device), trial_table()
    assert_array_equal(*(model.fit(trial()).posterior(frame).draws for _ in range(2)))


class FarColumn(torch.nn.Module):
    def forward(self, states):
        return states[:, torch.tensor([0, 7], device=states.device)]


@on_each_device
@pytest.mark.parametrize(
    "approximator", [GaussianProcess(RBFKernel(active_dims=[7])), BayesianNeural(network=FarColumn())]
)
def test_a_module_that_reads_a_missing_column_leaves_the_device_usable(device, approximator):
    with pytest.raises(ValueError, match="cannot take the states"):
        nq.NFQI(approximator, draws=4, device=device).fit(trial())
    assert nq.NFQI(QUICK["linear"], gamma=0.5, draws=8, device=device).fit(trial()).converged_


@pytest.mark.cuda
def test_a_checkpoint_from_a_gpu_is_refused_on_the_cpu(tmp_path, monkeypatch):
    model = nq.NFQI(QUICK["linear"], gamma=0.6, draws=8)
    interrupted(model, tmp_path / "work", monkeypatch)
    with pytest.raises(nq.ModelFileError, match="begun on cuda"):
        model.set_params(device="cpu").fit(trial(), checkpoint=tmp_path / "work")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends that there is a GPU")
def test_a_checkpoint_knows_what_auto_meant_where_it_was_written(tmp_path, monkeypatch):
    model = nq.NFQI(QUICK["linear"], gamma=0.6, draws=8)
    interrupted(model, tmp_path / "cpu", monkeypatch)
    with monkeypatch.context() as with_gpu:
        with_gpu.setattr(_checkpoint, "resolve_device", lambda name: torch.device("cuda"))
        interrupted(model, tmp_path / "cuda", monkeypatch)
        with pytest.warns(nq.FitWarning, match="begun on the CPU, and goes on there"):
            model.fit(trial(), checkpoint=tmp_path / "cpu")
    with pytest.raises(nq.ModelFileError, match="begun on cuda, and this one would run on cpu"):
        model.fit(trial(), checkpoint=tmp_path / "cuda")


def test_compare_leaves_each_models_device_to_the_worker_that_fits_it():
    models = {
        device: nq.NFQI(QUICK["linear"], gamma=0.5, draws=8, device=device) for device in ("cuda:99", "auto")
    }
    with pytest.warns(nq.FitWarning, match="no such GPU"):
        result = nq.compare(models, trial(trial_table(120)), folds=2, policy_value=QUICK["linear"], horizon=2)
    assert result.table.groupby("model")["value"].count().to_dict() == {"auto": 2, "cuda:99": 0}
    assert "over a horizon of 2 steps, gamma 0.5" in result.table.attrs["value"]
    assert result.table.attrs["value"] in repr(result)
