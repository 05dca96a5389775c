import psutil
import pytest

from nested_q._utils import memory

MB = 10**6


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs resource limits")
@pytest.mark.parametrize(("kind", "taken"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_leaves_what_the_process_has_not_taken(kind, taken):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), taken) + 300 * MB, before[1]))
    try:
        free = memory.free_memory()
    finally:
        process.rlimit(kind, before)
    assert free == pytest.approx(300 * MB, rel=0.1)


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": MB,
                "job/memory.max": 50 * MB,
                "job/memory.current": 30 * MB,
                "job/memory.stat": f"anon 1\ninactive_file {10 * MB}",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            {
                "memory/memory.limit_in_bytes": 50 * MB,
                "memory/memory.usage_in_bytes": 30 * MB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MB}",
            },
        ),
    ],
    ids=["a batch job, version 2", "a container, version 1"],
)
def test_a_cgroup_leaves_its_limit_less_what_it_cannot_give_back(memberships, files, tmp_path, monkeypatch):
    for name, content in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_HIERARCHY", tmp_path)
    assert memory.free_memory() == 30 * MB
