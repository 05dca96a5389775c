from hashlib import blake2b

import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.transitions._fingerprints import fingerprints, of_whole_table, shared_episodes
from nested_q.transitions._transitions import take

SHAPES = {"wide": (300, 3, 30), "long": (200, 10, 1), "one step": (500, 1, 1), "levels": (400, 12, 2)}


def table(shape, seed=0):
    (episodes, steps, columns), rng = SHAPES[shape], np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(episodes * steps, columns))).add_prefix("x")
    frame["r"] = rng.normal(size=len(frame))
    if shape == "levels":
        frame = (frame > 0.5) * 1.1
    frame["id"], frame["t"] = np.divmod(np.arange(len(frame)), steps)
    return frame.assign(a=rng.choice(3, len(frame), p=[0.7, 0.2, 0.1]))


def shared(trained, evaluated):
    one, other = (
        nq.Transitions.from_frame(
            frame, episode="id", time="t", state=list(frame.filter(like="x")), action="a", reward="r"
        )
        for frame in (trained, evaluated)
    )
    return shared_episodes(fingerprints(one.states, one), other.states, other)


def renamed_part(frame):
    ids = np.random.default_rng(0).permutation(frame["id"].max() + 1)
    return frame.assign(id=ids[frame["id"]]).query("id % 2 == 0")


EDITS = {
    "rounded": lambda f: f.round(4),
    "rounded coarsely": lambda f: f.round(1),
    "rewards in other units": lambda f: f.eval("r = 3 - 10 * r"),
    "another reward": lambda f: f.eval("r = 1 * (r > 0)"),
    "states in other units": lambda f: f.eval("x0 = 18 * x0 + 2"),
    "two steps": lambda f: f.query("t < 2"),
    "one step, rounded and rescaled": lambda f: f.query("t < 1").round(2).eval("r = r / 7"),
    "a rounded part under other ids": lambda f: renamed_part(f).round(2),
    "a rescaled, shorter part under other ids": lambda f: renamed_part(f).query("t < 8").eval("r = r / 7"),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("edit", EDITS)
def test_edited_episodes_are_recognized_and_new_ones_are_not(shape, edit):
    edited = EDITS[edit](table(shape))
    assert 0 < shared(table(shape), edited) <= edited["id"].nunique()
    assert not shared(table(shape, seed=1), edited)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_the_parts_of_a_table_share_nothing(shape, share):
    frame = table(shape, seed=2)
    is_held = np.random.default_rng(0).random(len(frame))[frame["id"]] < share
    assert not shared(frame[~is_held], frame[is_held])


@pytest.mark.parametrize("seed", range(5))
def test_a_file_recognizes_a_part_of_its_table_but_no_single_episode(seed):
    roles = {"episode": "id", "time": "t", "state": "x0", "action": "a", "reward": "r"}
    own, other = (nq.Transitions.from_frame(table("long", one), **roles) for one in (seed, 9))
    kept = of_whole_table(fingerprints(own.states, own))
    part, single = take(own, own.episodes < 40), take(own, own.episodes == 0)
    assert [shared_episodes(kept, one.states, one) for one in (own, part, single, other)] == [200, 40, 0, 0]
    assert not np.isin(fingerprints(own.states, own), kept).any()


def test_the_hashes_of_format_1_are_still_recognized():
    rng = np.random.default_rng(0)
    states, rewards = rng.normal(size=(2, 12))
    data = nq.Transitions.from_arrays(
        states=states, next_states=states, actions=[0, 1] * 6, rewards=rewards, episodes=np.arange(12) // 3
    )
    episodes = np.c_[states, rewards].astype("<f4").reshape(4, -1)
    digests = b"".join(blake2b(episode.tobytes(), digest_size=8).digest() for episode in episodes[:3])
    assert shared_episodes(np.sort(np.frombuffer(digests, "<u8"))[None], data.states, data) == 3
