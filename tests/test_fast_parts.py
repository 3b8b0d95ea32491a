"""Edge cases of the parts that the chapters of `nbs/3_beyond` define."""

import pytest
import torch
from torch.nn.functional import normalize

from abc_cct.fast.config import FastConfig
from abc_cct.fast.discriminant import solve
from abc_cct.fast.patches import best_matches
from abc_cct.fast.projection import whiten_summaries
from abc_cct.fast.self_training import SelfTrainer, View
from abc_cct.learners.learner import Learner


def test_fitting_twice_gives_the_same_projection():
    features = torch.randn(400, 64)
    assert torch.equal(whiten_summaries(features, [64]).basis, whiten_summaries(features, [64]).basis)


def test_features_that_never_vary_cause_no_division_by_zero():
    assert whiten_summaries(torch.ones(3, 8), [8])(torch.rand(2, 8)).isfinite().all()


def test_solving_in_several_blocks_gives_what_one_block_gives():
    labels = torch.arange(300) % 3
    samples = torch.randn(300, 1, 2, generator=torch.Generator().manual_seed(0)) + labels[:, None, None]
    once = solve(samples, labels, torch.ones(300), torch.arange(3), 0.1)
    eightfold = solve(samples.repeat(8, 1, 1), labels.repeat(8), torch.ones(2400), torch.arange(3), 0.1)
    torch.testing.assert_close((eightfold.metric, eightfold.means), (once.metric, once.means))


def test_each_part_picks_its_own_token_and_a_class_scores_as_its_best_template():
    sides = torch.eye(3)[torch.tensor([[0, 1], [2, 2]])]
    model = solve(sides, torch.arange(2), torch.ones(2), owners=torch.tensor([0, 0]), shrinkage=0.1)
    photo = torch.tensor([[[0, 0.8, 0.6], [1, 0, 0]]])
    assert torch.equal(model.matched(photo, torch.tensor([0])), photo.flip(1))
    torch.testing.assert_close(model.template_scores(photo), torch.tensor([[0.9, 0.6]]))
    torch.testing.assert_close(model.class_scores(model.template_scores(photo)), torch.tensor([[0.9]]))


def test_matching_in_several_blocks_gives_one_plain_product():
    torch.manual_seed(0)
    photos, parts = torch.randn(20, 256, 8), torch.randn(12, 80, 8)
    plain = torch.einsum("ptd,kjd->pkjt", photos, parts).amax(dim=3)
    torch.testing.assert_close(best_matches(photos, parts), plain)


@pytest.fixture
def rings():
    """23 photos of each of ten products, of which the last is not in the catalog."""
    torch.manual_seed(0)
    turn = torch.linspace(0, 2 * torch.pi, 25)[:24, None, None]
    center, east, north = torch.randn(3, 10, 512)
    views = normalize(center + turn.cos() * east + turn.sin() * north + 0.1 * torch.randn(24, 10, 512), dim=2)
    return View.of(views[0, :9], torch.arange(9), views[1:].flatten(0, 1))


def test_a_step_returns_the_share_of_fed_photos_that_got_a_label(rings):
    learner, everything = SelfTrainer(rings, FastConfig()), torch.arange(230)
    assert isinstance(learner, Learner)
    assert [learner.step(everything) for _ in range(3)][-1] == 0.9
    assert learner.labels.tolist() == [*range(9), -1] * 23
    assert SelfTrainer(rings, FastConfig(strangers=False)).step(everything) == 1


def test_a_restored_learner_takes_the_same_next_step(rings):
    first, second = SelfTrainer(rings, FastConfig()), SelfTrainer(rings, FastConfig())
    first.step(torch.arange(12))
    second.load_state_dict(first.state_dict())
    for learner in (first, second):
        learner.step(torch.arange(230))
    assert torch.equal(first.scores(), second.scores()) and torch.equal(first.features(), second.features())


def test_full_caution_learns_no_metric_and_no_handicaps(rings):
    bold, careful = (SelfTrainer(rings, FastConfig(caution=each)) for each in (0, 1))
    for learner, is_plain in [(bold, False), (careful, True)]:
        learner.step(torch.arange(230))
        model = learner.whole.discriminant
        assert torch.allclose(model.metric, torch.eye(512)) == is_plain == (not model.baseline.any())


def test_a_stranger_is_suspected_and_less_so_once_answers_name_it(rings):
    def suspicion(answers):
        learner = SelfTrainer(rings, FastConfig(strangers=False), answers=answers)
        for _ in range(3):
            learner.step(torch.arange(230))
        learner.add_suspicions()
        model = learner.whole.discriminant
        return model.suspicion(rings.tokens, model.template_scores(rings.tokens)).view(23, 10).mean(dim=0)

    unasked = suspicion({})
    assert unasked[9] > 0.5 and unasked[:9].max() < 0.3
    assert suspicion({9: 0, 119: 0})[9] < unasked[9] - 0.2
