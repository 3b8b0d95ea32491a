"""`train_cct` with a researcher's own encoder and data."""

import copy

import pytest
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import Subset, TensorDataset

from abc_cct import InputError, train_cct

pytestmark = pytest.mark.filterwarnings("ignore:.*has collapsed")
PICTURES = torch.rand(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SOURCE, POOL = TensorDataset(PICTURES[:20], torch.arange(20) % 4), PICTURES[20:]
SHORT = {"steps": 6, "batch_size": 4, "head": (8,)}


class Viewing(nn.Module):
    """It has batch norm, dropout, a frozen layer, and a `view` that channels-last would break."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 4, 3).requires_grad_(False)
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, pixels):
        return self.layers(self.frozen(pixels)).view(len(pixels), -1)


def vit():
    return timm.create_model("test_vit", img_size=8, patch_size=4, depth=2, drop_path_rate=0.2)


def same(first, second):
    return all(
        a.equal(b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("variant", ["modified", "code", "text"])
@pytest.mark.parametrize("make", [Viewing, vit])
def test_a_stopped_run_resumes_to_the_same_weights_and_the_encoder_is_untouched(tmp_path, make, variant):
    def stop(run):
        run.compare(POOL[:2], POOL[:2])  # Looking changes nothing.
        if run.step == 2:
            raise KeyboardInterrupt

    encoder = make()
    before, call = copy.deepcopy(encoder), SHORT | {"variant": variant}
    with pytest.raises(KeyboardInterrupt):
        train_cct(encoder, SOURCE, POOL, on_step=stop, checkpoint=tmp_path / "run", **call)
    steps = []
    resumed = train_cct(
        encoder, SOURCE, POOL, on_step=lambda run: steps.append(run.step), checkpoint=tmp_path / "run", **call
    )
    whole = train_cct(encoder, SOURCE, POOL, **call)
    assert steps == [3, 4, 5] and same(resumed.network, whole.network) and resumed.history == whole.history
    assert same(encoder, before) and whole.translation.config.cross_heads == (make is vit)
    with pytest.raises(InputError, match="differs in pool"):
        train_cct(encoder, SOURCE, POOL[1:], checkpoint=tmp_path / "run", **call)


def test_frozen_weights_stay_frozen_in_both_networks():
    run = train_cct(encoder := Viewing(), SOURCE, POOL, **SHORT).translation
    for network in (run.classifier, run.discriminator):
        branch = network.difference.branches.right
        assert same(branch.frozen, encoder.frozen) and not same(branch.layers[0], encoder.layers[0])


def test_a_label_in_the_pool_is_never_read():
    encoder = Viewing()
    pools = [POOL, Subset(TensorDataset(POOL, torch.arange(20)), range(20)), [(each, "?") for each in POOL]]
    first, *others = (train_cct(encoder, SOURCE, pool, **SHORT).network for pool in pools)
    assert all(same(first, other) for other in others)


def test_a_score_does_not_depend_on_the_other_pictures():
    run = train_cct(Viewing(), SOURCE, POOL, labeled=(POOL[:4], [0, 1, 0, 1]), learning_rate=0.01, **SHORT)
    scores = run.compare(POOL, POOL)
    assert scores.std() > 1e-3
    torch.testing.assert_close(run.compare(POOL[:1], POOL[5:6]), scores[:1, 5:6])


def test_the_losses_are_logged_for_tensorboard(tmp_path):
    run = train_cct(Viewing(), SOURCE, POOL, log_dir=tmp_path, **SHORT)
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("discriminator_loss")
    assert [each.value for each in logged] == pytest.approx([each.discriminator_loss for each in run.history])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"cross_heads": 1}, "only the heads of timm"),
        ({"step": 5}, "not 'step'"),
        ({"blocks": 1}, "not 'blocks'"),
        ({"mates": "mined"}, "mates must be one of self, random"),
        ({"variant": "paper"}, "text, code, modified"),
        ({"labeled": POOL}, "a picture and a class index"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(mistake, message):
    with pytest.raises(InputError, match=message):
        train_cct(Viewing(), SOURCE, POOL, on_step=pytest.fail, **SHORT | mistake)
