"""The estimators as scikit-learn, joblib and serving tools handle them."""

import copy
import io
import pickle

import joblib
import numpy as np
import pytest

from abc_cct import Comparator
from abc_cct.comparison.translate import CCTConfig
from abc_cct.data.turntable import draw_turntable
from abc_cct.learners.trainer import DivergedError
from abc_cct.runtime.errors import UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")
JOB = draw_turntable(4, views=4)


def through_joblib(model):
    joblib.dump(model, buffer := io.BytesIO())
    return joblib.load(io.BytesIO(buffer.getvalue()))


COPIERS = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_joblib]


def test_a_copy_of_a_comparator_gives_the_same_scores(tiny_vit):
    model = Comparator(config=CCTConfig(head=(16,), steps=2, batch_size=4), backbone=tiny_vit, size=28)
    assert not copy.deepcopy(model).__sklearn_is_fitted__()
    model.fit(JOB.pool.pictures, JOB.pool.labels, pool=JOB.test.pictures)
    scores = model.compare(JOB.catalog.pictures, JOB.test.pictures)
    for each in [*(copier(model) for copier in COPIERS), model]:
        np.testing.assert_array_equal(each.compare(JOB.catalog.pictures, JOB.test.pictures), scores)


@pytest.mark.parametrize("error", [UnavailableError("weights", "no network"), DivergedError(7)])
def test_an_error_comes_back_from_a_worker_as_it_was_raised(error):
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))
