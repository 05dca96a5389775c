import pytest
from sklearn.preprocessing import SplineTransformer, StandardScaler

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.model._settings_json import decode, encode


def arguments(encoded):
    return dict(encoded["estimator"][1]["dict"])


def test_only_another_librarys_defaults_are_left_out():
    own = arguments(encode(HierarchicalLinear(SplineTransformer(3, degree=3))))
    assert own.keys() == HierarchicalLinear().get_params().keys()
    assert arguments(own["basis"]) == {"n_knots": 3}


def test_an_argument_of_another_version_is_dropped_only_at_its_default():
    def stored(value):
        return {"estimator": ["StandardScaler", encode({"with_mean": False, "handle_missing": value})]}

    assert repr(decode(stored("error"), ())) == repr(StandardScaler(with_mean=False))
    with pytest.raises(nq.ModelFileError, match=r"handle_missing='zeros'.*version of sklearn"):
        decode(stored("zeros"), ())
