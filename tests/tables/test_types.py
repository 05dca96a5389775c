"""One rule decides a column's type, for a frame and for a file."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nested_q as nq
from nested_q._fqi.constraints import Mask
from nested_q._tables.reading import Format, read_table
from nested_q._tables.writing import write_table
from nested_q.cli import _inputs

pytestmark = pytest.mark.filterwarnings("error::nested_q.DataWarning")
ROLES = {"episode": "id", "time": "t", "state": ["x"], "action": "a", "reward": "r"}
OTHERS = ["group", "background", "terminal", "subject", "next_state", "categorical", "missing", "date_format"]
LAB = np.random.default_rng(0).lognormal(1, 0.5, 100).round(2)
ICD = ["038.9", "38.9", "250.1", "250.10"]


def table(x, **columns):
    return pd.DataFrame({"id": range(len(x)), "t": 0, "x": x, "a": "hold", "r": 0.0} | columns)


def from_frame(frame, **options):
    return nq.Transitions.from_frame(frame, **ROLES | options)


@pytest.fixture(params=["frame", "csv", "parquet"])
def read(request, tmp_path):
    def from_file(frame, **given):
        write_table(path := tmp_path / f"table.{request.param}", [frame])
        options = dict.fromkeys(OTHERS) | ROLES | given
        return _inputs.transitions(_inputs.read_decisions(path, options), **options)

    return from_frame if request.param == "frame" else from_file


def sparse(word):
    return table(np.where(np.arange(100) < 60, word, LAB.astype(str)))


@pytest.mark.parametrize("marker", [".", ".a", ".B", "NULL", r"\N", "NA", ""])
def test_markers_among_numbers_are_missing(read, marker):
    data = read(sparse(marker), impute="median")
    assert_array_equal(data.states[:, 0], np.r_[[np.median(LAB[60:])] * 60, LAB[60:]])
    assert data.imputed.sum() == 60
    with pytest.raises(nq.DataError, match=r"'x', row 0.*missing"):
        read(sparse(marker))


@pytest.mark.parametrize("word", ["<0.5", "<=0.5", "not done", "-", "4.1 H"])
def test_a_word_in_a_lab_is_refused_until_it_is_declared(read, word):
    with pytest.raises(nq.DataError, match=f"'x', row 0.*{word}' is not a number"):
        read(sparse(word), impute="median")
    assert_array_equal(read(sparse(word), impute="median", missing=[word]).states[60:, 0], LAB[60:])


def test_numbers_held_as_text_are_numbers_unless_they_are_a_few_codes():
    with pytest.warns(nq.DataWarning, match="numbers as text"):
        assert_array_equal(from_frame(table(LAB.astype(str))).states[:, 0], LAB)
    assert from_frame(table(["-0.0", "0.0", "."]), impute="median").states.tolist() == [[0]] * 3
    assert from_frame(table(["1", "2", "3"])).schema.columns[0].levels == ("1", "2", "3")


def test_a_measurement_held_as_categories_is_refused_until_it_is_declared():
    with pytest.raises(nq.DataError, match=r"counts as .* categories.*plain numbers"):
        from_frame(table(pd.Categorical(LAB)))
    assert from_frame(table(pd.Categorical(LAB)), categorical=["x"]).schema.columns[0].levels == tuple(
        np.unique(LAB)
    )


def test_the_order_of_categories_is_kept():
    grades = pd.Categorical(["low", "high", "mid"], ["none", "low", "mid", "high"], ordered=True)
    (column,) = from_frame(table(grades)).schema.columns
    assert [column.levels[code] for code in column.order] == ["low", "mid", "high"]
    assert not from_frame(table(grades.as_unordered())).schema.columns[0].order


@pytest.mark.parametrize("codes", [ICD, ICD[:2], ICD[2:], ["250", "250.0"], ["1e3", "4.10"]])
def test_codes_keep_their_spelling(read, codes):
    warnings.filterwarnings("ignore", ".*look alike")
    data = read(table(codes, g=codes), categorical=["x"], group="g", background=codes[1])
    assert data.schema.decode(data.states)["x"].tolist() == codes
    assert [data.group_labels[group] for group in data.groups] == codes
    assert data.group_labels[0] == codes[1]


def test_codes_that_would_merge_are_labels_unasked(read):
    with pytest.warns(nq.DataWarning, match="look alike"):
        data = read(table(ICD[2:], a=ICD[2:]))
    assert data.action_labels == data.schema.columns[0].levels == ("250.1", "250.10")
    assert read(table(ICD)).schema.columns[0].levels == tuple(sorted(ICD))


@given(st.lists(st.text("'=+-@a1.", min_size=1, max_size=4), min_size=1, max_size=8))
def test_written_text_reads_back(tmp_path_factory, labels):
    write_table(path := tmp_path_factory.getbasetemp() / "t.csv", [pd.DataFrame({"+x": labels})])
    assert read_table(path, ["+x"], Format(), text=["+x"])["+x"].tolist() == labels


@pytest.mark.parametrize(
    ("times", "order"),
    [
        (["12/18/23", "01/20/24", "12/04/23"], [2, 0, 1]),
        (["99-12-31", "99-01-02", "00-01-01"], [1, 0, 2]),
        (["11JAN2024:08:00:00", "11JAN2024:07:59:59", "02FEB2024:00:00:00"], [1, 0, 2]),
        (["11JAN24:08:00", "11JAN24:07:00", "02FEB23:09:00"], [2, 1, 0]),
        (["8:00", "10:00", "10:00:01"], [0, 1, 2]),
        (["12:30 AM", "9:00 AM", "12:15 PM"], [0, 1, 2]),
    ],
)
def test_times_in_other_spellings(read, times, order):
    with warnings.catch_warnings(action="ignore"):
        assert read(table([0, 1, 2], id=0, t=times)).states[:, 0].tolist() == order


@pytest.mark.parametrize(
    ("times", "cause", "date_format", "order"),
    [
        (["24/01/21", "24/02/02", "24/02/14"], "day or the year first", "%y/%m/%d", [0, 1, 2]),
        (["24/01/21", "24/02/02", "24/02/14"], "day or the year first", "%d/%m/%y", [1, 2, 0]),
        (["23:00", "01:00", "12:00"], "may pass midnight", "%H:%M", [1, 2, 0]),
    ],
)
def test_doubtful_times_are_refused_until_their_format_is_given(read, times, cause, date_format, order):
    frame = table([0, 1, 2], id=0, t=times)
    with pytest.raises(nq.DataError, match=cause):
        read(frame)
    with warnings.catch_warnings(action="ignore"):
        assert read(frame, date_format=date_format).states[:, 0].tolist() == order


@given(st.integers(-999, 999), st.sampled_from([">=", ">", "<=", "<", "==", "!="]))
def test_forbid_holds_at_its_boundary_in_any_precision(tenths, comparison):
    exact = np.array([tenths - 1, tenths, tenths + 1]) / 10
    forbidden = pd.DataFrame({"x": [-1, 0, 1]}).eval(f"x {comparison} 0")
    for values in (exact, exact.astype("float32"), exact.astype("float32").astype(float)):
        data = from_frame(table(values))
        for threshold in (exact[1], np.float32(exact[1])):
            allowed = Mask([("hold", ("x", comparison, threshold))], data.schema)(data.states, data.groups)
            assert_array_equal(allowed[:, 0], ~forbidden)


def test_forbid_tells_large_whole_numbers_apart():
    data = from_frame(table([1_700_000_000, 1_700_000_001]))
    mask = Mask([("hold", ("x", ">", 1_700_000_000))], data.schema)
    assert mask(data.states, data.groups)[:, 0].tolist() == [True, False]


@pytest.mark.parametrize("codes", [[999999], [-999] * 40, [-2147483648, 999, 998], [99], [4321.5]])
def test_missing_value_codes_are_named_and_can_be_declared(read, codes):
    frame = table(np.r_[codes, LAB])
    with pytest.raises(nq.DataError, match=f"'x' holds {codes[0]}.* in row 0"):
        read(frame)
    data = read(frame, missing=[str(code) for code in codes], impute="median")
    assert_array_equal(data.states[:, 0], np.r_[[np.median(LAB)] * len(codes), LAB])
    assert_allclose(data.schema.parse(frame[:1]), np.median(LAB))


def test_a_code_in_the_reward_is_named_and_a_bonus_is_not(read):
    with pytest.raises(nq.DataError, match="'r' holds -999 in row 100"):
        read(table(np.r_[LAB, 3], r=np.r_[LAB, -999]))
    assert read(table(np.r_[LAB, 3], r=np.r_[LAB, 1000])).rewards.max() == 1000


@given(st.integers(0, 999))
def test_skewed_and_sparse_columns_stay_quiet(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "x": rng.lognormal(0, 1, 300),
        "dose": rng.choice([0, 5, 100], 300),
        "n": rng.poisson(0.2, 300),
    }
    assert len(from_frame(table(**columns), state=list(columns))) == 300


@pytest.mark.parametrize("column", ["x", "r"])
def test_values_too_large_to_square_are_refused(read, column):
    with pytest.raises(nq.DataError, match=f"'{column}', row 1.*too large to square"):
        read(table([1.0, 2.0]).assign(**{column: [1, 8.99e307]}))


def test_half_precision_is_read_as_it_prints():
    assert from_frame(table(np.array([5.1, 5.2], np.float16))).states[:, 0].tolist() == [5.1, 5.2]
