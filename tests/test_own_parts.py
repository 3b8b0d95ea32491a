"""A user's own distance or ranker sets the order in which a `Recognizer` feeds its pool."""

from types import SimpleNamespace

import pytest
import torch
from sklearn.base import clone

from abc_cct import Recognizer
from abc_cct.curriculum.ranking import ByBelief, FixedOrder
from abc_cct.data.turntable import draw_turntable
from abc_cct.recognizer.ordering import order_pool
from abc_cct.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::abc_cct.runtime.errors.InputWarning")
JOB = draw_turntable(2, views=8)
POOL = sorted(JOB.pool.pictures, key=lambda picture: picture.digest)
RECIPES = {"fast": {}, "paper": {"steps": 20, "batch_size": 1}}


class Arbitrary:
    """A distance by content that no network would agree with."""

    def __init__(self, pictures):
        self.places = torch.tensor([float(int(picture.digest[8:12], 16)) for picture in pictures])
        self.defined = torch.ones(len(pictures), dtype=torch.bool)

    def __call__(self, rows, columns):
        return (self.places[rows, None] - self.places[columns]).abs()


@pytest.fixture
def fit(tiny_vit):
    def fitted(recipe="fast", *, pool=JOB.pool.pictures, saves=None, **part):
        model = Recognizer(recipe=recipe, backbone=tiny_vit, size=28, **RECIPES.get(recipe, {}), **part)
        return clone(model).fit(JOB.catalog.pictures, JOB.catalog.labels, pool=pool, **saves or {})

    return fitted


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("part", ["distance", "ranker"])
def test_the_record_follows_the_part_and_the_model_loads_without_it(fit, recipe, part, tmp_path):
    if part == "distance":
        model, expected = fit(recipe, distance=Arbitrary), order_pool(JOB.catalog, POOL, Arbitrary)
    else:
        model, expected = fit(recipe, ranker=FixedOrder(torch.arange(len(POOL)).flip(0))), POOL[::-1]
    assert [photo.digest for photo in model.record_.photos] == [picture.digest for picture in expected]
    assert model.record_.history[-1].fed == len(POOL)
    model.save(tmp_path)
    loaded = Recognizer.load(tmp_path)
    assert loaded.distance is None and loaded.ranker is None and loaded.record_ == model.record_


def test_without_a_pool_the_distance_is_not_made(fit):
    assert fit(pool=None, distance=lambda pictures: 1 / 0).record_.photos == []


def test_a_run_in_an_order_of_ones_own_resumes_only_with_one(fit, tmp_path):
    saves = {"checkpoint": tmp_path / "checkpoint", "checkpoint_every": 0}
    first = fit("paper", distance=Arbitrary, saves=saves)
    with pytest.raises(InputError, match="order"):
        fit("paper", saves=saves | {"resume": True})
    assert fit("paper", distance=Arbitrary, saves=saves | {"resume": True}).record_ == first.record_


def always(chosen):
    return SimpleNamespace(next=lambda count, fed, learner: chosen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distance": Arbitrary, "ranker": ByBelief()}, "not both"),
        ({"recipe": "paper", "distance": "local", "ranker": ByBelief()}, "not both"),
        ({"recipe": "finetune", "distance": Arbitrary}, "finetune recipe has no use for distance"),
        ({"recipe": "finetune", "ranker": ByBelief()}, "finetune recipe has no use for ranker"),
        ({"distance": "local"}, "fast recipe has no use for distance"),
        ({"distance": torch.eye(3)}, "distance must be a name, or a function"),
        ({"distance": Arbitrary(POOL)}, "distance must be a name, or a function"),
        ({"distance": len}, "must return a Distance"),
        ({"distance": lambda pictures: Arbitrary(pictures[2:])}, "one for each picture"),
        ({"ranker": "belief"}, "must be a Ranker"),
        ({"ranker": ByBelief}, "must be a Ranker"),
        ({"ranker": always(None)}, "tensor of integer indices"),
        ({"ranker": always(torch.ones(9))}, "tensor of integer indices"),
        ({"ranker": always(torch.tensor([0, -1]))}, "index -1, which is outside"),
        ({"ranker": always(torch.tensor([0, len(POOL)]))}, f"outside the pool of {len(POOL)}"),
        ({"ranker": always(torch.tensor([3, 3]))}, "index 3, which is repeated"),
        ({"ranker": always(torch.arange(3))}, "index 0, which was already fed"),
        ({"ranker": always(torch.arange(0))}, "and returned 0"),
    ],
)
def test_a_wrong_part_is_refused(fit, options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)
