import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# The suite runs one worker per core.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
matplotlib.use("agg")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def public_data(name):
    path = Path(os.environ.get("NESTED_Q_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent; set NESTED_Q_DATA to the folder that holds it")
    return path


@pytest.fixture(scope="session")
def opioid_csv():
    return public_data("opioid-trial/weekly.csv")


@pytest.fixture(scope="session")
def mimic_demo():
    return public_data("mimic-iv-demo")
