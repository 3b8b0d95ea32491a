"""The estimators as scikit-learn, joblib and serving tools handle them."""

import copy
import io
import pickle

import joblib
import numpy as np
import pytest
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV

from abc_cct import Comparator, InputError, InputWarning, Recognizer
from abc_cct.comparison.translate import CCTConfig
from abc_cct.data.images import Picture
from abc_cct.data.turntable import draw_turntable
from abc_cct.learners.trainer import DivergedError
from abc_cct.runtime.errors import UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")
JOB = draw_turntable(4, views=4)


def through_joblib(model):
    joblib.dump(model, buffer := io.BytesIO())
    return joblib.load(io.BytesIO(buffer.getvalue()))


COPIERS = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_joblib]


@pytest.fixture
def small(tiny_vit):
    return Recognizer(backbone=tiny_vit, size=28)


@pytest.mark.parametrize("settings", [{}, {"recipe": "finetune", "steps": 1, "batch_size": 2}], ids=str)
def test_a_copy_of_a_recognizer_predicts_the_same_and_has_a_life_of_its_own(small, settings):
    model = small.set_params(**settings).fit(JOB.catalog.pictures, JOB.catalog.labels, pool=JOB.pool.pictures)
    probabilities = model.predict_proba(JOB.test.pictures)
    for copier in COPIERS:
        np.testing.assert_array_equal((twin := copier(model)).predict_proba(JOB.test.pictures), probabilities)
        assert len(twin.remove("product-01").classes_) == 3
    np.testing.assert_array_equal(model.predict_proba(JOB.test.pictures), probabilities)


def test_a_pickle_from_a_later_process_of_a_launch_can_be_saved_elsewhere(small, tmp_path, monkeypatch):
    with monkeypatch.context() as launch:
        launch.setenv("RANK", "1")
        pickled = pickle.dumps(small.fit(JOB.catalog.pictures, JOB.catalog.labels))
    pickle.loads(pickled).save(tmp_path)
    assert len(Recognizer.load(tmp_path).classes_) == 4


def test_rows_labeled_minus_one_are_the_pool(small):
    labels, pool = [0, 1, 2, 3], JOB.pool.pictures
    expected = small.fit(JOB.catalog.pictures, labels, pool=pool).predict_proba(JOB.test.pictures)
    with pytest.warns(InputWarning, match="-1"):
        small.fit(JOB.catalog.pictures + pool, labels + [-1] * len(pool))
    np.testing.assert_array_equal(small.predict_proba(JOB.test.pictures), expected)


def test_score_weighs_photos_as_scikit_learn_does(small):
    photos, weights = JOB.test.pictures, np.arange(8) ** 2
    guesses = small.fit(JOB.catalog.pictures, JOB.catalog.labels).predict(photos)
    truth = ["unknown", "unknown", *guesses[2:7], "unknown"]
    expected = accuracy_score(truth, guesses, sample_weight=weights)
    assert small.score(photos, truth, sample_weight=weights) == pytest.approx(expected)
    with pytest.warns(InputWarning, match="gone"):
        assert small.score([*photos, Picture.of("gone.jpg")], [*truth, "a"], [*weights, 9]) == pytest.approx(
            expected
        )
    for wrong in (weights[1:], -weights, 0 * weights):
        with pytest.raises(InputError, match="sample_weight"):
            small.score(photos, truth, sample_weight=wrong)


def test_a_grid_search_fits_and_scores_a_recognizer(small):
    search = GridSearchCV(small, {"size": [28, 42]}, cv=2, error_score="raise")
    assert len(search.fit(JOB.pool.pictures, JOB.pool.labels).predict(JOB.test.pictures)) == 8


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
