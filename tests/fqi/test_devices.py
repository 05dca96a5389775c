"""Device placement. The meta device holds no numbers, so it checks whatever does not branch on one."""

import ast
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import QUICK, ROOT, trial, trial_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nested_q as nq
from nested_q._fqi.backups import Maximum
from nested_q.model._estimator import fitted

every_class = pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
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
