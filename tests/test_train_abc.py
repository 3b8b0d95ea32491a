"""`train_abc` as a researcher calls it: with their own network, data set and method."""

import copy
import random

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from abc_cct import FixMatch, FreeMatch, InputError, train_abc

SHORT = {"steps": 60, "labeled_batch": 6, "unlabeled_batch": 12}
TRUTH = torch.randperm(45, generator=torch.Generator().manual_seed(0)) % 3


def colored(classes):
    noise = torch.rand(len(classes), 3, 6, 10, generator=torch.Generator().manual_seed(0))
    return 0.3 * noise + 0.7 * torch.eye(3)[classes, :, None, None]


CATALOG, POOL = TensorDataset(colored(torch.arange(3)), torch.arange(3)), colored(TRUTH)


class Net(nn.Module):
    """It defines its head first, calls `view`, and has batch norm and dropout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.hidden = nn.Linear(7, 3), nn.Linear(4 * 4 * 8, 7)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))

    def forward(self, pixels):
        return self.head(self.hidden(self.body(pixels).view(len(pixels), -1)))


class Jittered(Dataset):
    def __len__(self):
        return len(POOL)

    def __getitem__(self, index):
        return POOL[index] * (0.9 + 0.05 * torch.rand(()) + 0.05 * random.random()), None


class Rising:
    """A method whose state is only in its attributes."""

    def __init__(self):
        self.threshold, self.calls = 0.3, torch.zeros(())

    def __call__(self, network, batch):
        self.threshold, self.calls = self.threshold + 0.014, self.calls + 1
        return FixMatch(self.threshold, 1 + float(self.calls) / 50)(network, batch)


def weights(network):
    return torch.cat([each.flatten().float() for each in network.state_dict().values()])


def stop_at(number):
    def stop(step):
        if step.step == number:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("order", ["global", "random", None, torch.arange(45).flip(0)])
def test_results_are_in_the_callers_order_and_the_network_is_untouched(order):
    before = weights(network := Net())
    run = train_abc(network, CATALOG, POOL, order=order, **SHORT)
    assert type(run.network) is Net and weights(network).equal(before) and network.training
    assert run.network(POOL).argmax(dim=1).equal(TRUTH)
    given = run.pseudo_labels >= 0
    assert given.sum() > 30 and run.pseudo_labels[given].equal(TRUTH[given])
    assert sorted(run.order.tolist()) == [*range(45)]
    assert not isinstance(order, torch.Tensor) or run.order.equal(order)


def test_no_label_of_the_pool_is_read():
    first, second = (
        train_abc(Net(), CATALOG, TensorDataset(POOL, labels), **SHORT) for labels in (TRUTH, 2 - TRUTH)
    )
    assert weights(first.network).equal(weights(second.network))


def test_every_order_has_the_same_warm_up_and_features_can_be_given():
    def brightness(network, pixels):
        return torch.stack([pixels.mean((1, 2, 3)), pixels[:, 0, 0, 0]], dim=1)

    plain, usual, own = (
        train_abc(Net(), CATALOG, POOL, **options, **SHORT)
        for options in ({"order": None}, {}, {"features": brightness})
    )
    assert plain.history[:12] == usual.history[:12] and plain.history[12].fed == 45 > usual.history[12].fed
    assert TRUTH[usual.order[:3]].tolist() == [0, 1, 2] and not own.order.equal(usual.order)


def test_the_callback_the_history_and_tensorboard_agree(tmp_path):
    seen = []
    run = train_abc(Net(), CATALOG, POOL, on_step=seen.append, log_dir=tmp_path, **SHORT)
    assert seen == run.history and [step.step for step in seen] == [*range(60)]
    assert [step.stage for step in seen] == [step.stage for step in run.curriculum.history]
    last = seen[-1]
    assert last.labeled_loss > 0 < last.unlabeled_loss and 0 < last.learning_rate < 0.03 / 4
    events = EventAccumulator(str(tmp_path)).Reload()
    for name in ("labeled_loss", "unlabeled_loss", "mask_rate", "learning_rate", "stage"):
        known = [getattr(step, name) for step in seen if getattr(step, name) is not None]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(known)


def test_watching_changes_nothing():
    plain, watched = (
        train_abc(Net(), CATALOG, Jittered(), on_step=watch, **SHORT)
        for watch in (None, lambda step: step.accuracy(CATALOG) + torch.rand(()))
    )
    assert plain.history == watched.history


@pytest.mark.parametrize(
    "method", [FixMatch(0.8), FreeMatch(0.9), Rising()], ids=lambda each: type(each).__name__
)
@pytest.mark.parametrize("stop", [5, 35])
def test_a_resumed_run_is_the_undisturbed_one(tmp_path, method, stop):
    def train(**options):
        return train_abc(Net(), CATALOG, Jittered(), method=copy.deepcopy(method), **options, **SHORT)

    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path / "run", on_step=stop_at(stop))
    seen = []
    resumed, whole = train(checkpoint=tmp_path / "run", on_step=seen.append), train()
    assert seen[0].step == stop + 1 and resumed.history == whole.history
    assert weights(resumed.network).equal(weights(whole.network))
    assert resumed.pseudo_labels.equal(whole.pseudo_labels) and resumed.order.equal(whole.order)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"pool": POOL.flip(0)}, "pool"),
        ({"order": "random"}, "order"),
        ({"method": FixMatch(0.5)}, "method"),
        ({"learning_rate": 0.01}, "learning_rate"),
        ({"network": nn.Sequential(nn.Flatten(), nn.Linear(180, 3))}, "network"),
    ],
)
def test_another_run_is_refused_and_the_checkpoint_is_kept(tmp_path, change, named):
    call = {"network": Net(), "catalog": CATALOG, "pool": POOL, "steps": 3, "checkpoint": tmp_path / "run"}
    train_abc(**call)
    saved = (tmp_path / "run").read_bytes()
    with pytest.raises(InputError, match=f"differs in {named}"):
        train_abc(**call | change)
    assert (tmp_path / "run").read_bytes() == saved


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    method = Rising()
    method.seen = {1, 2}
    with pytest.raises(InputError, match="method/seen: give the method a state_dict"):
        train_abc(Net(), CATALOG, POOL, method=method, checkpoint=tmp_path / "run", on_step=stop_at(0))


def test_a_network_without_an_ema_is_scored_in_evaluation_mode():
    run = train_abc(Net(), CATALOG, POOL, average_decay=0, steps=5)
    torch.testing.assert_close(run.trainer.scores(), run.network(POOL).softmax(dim=1))


def test_an_attention_mask_is_no_divergence():
    network = Net()
    network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert train_abc(network, CATALOG, POOL, steps=3).network.mask.equal(network.mask)


def test_an_empty_pool_is_supervised_training_and_a_wrong_keyword_is_named():
    run = train_abc(Net(), CATALOG, POOL[:0], steps=20)
    assert run.accuracy((POOL, TRUTH)) == 1 and len(run.order) == len(run.pseudo_labels) == 0
    with pytest.raises(InputError, match=r"labeled_batch.*not 'batch_size'"):
        train_abc(Net(), CATALOG, POOL, batch_size=4)


@pytest.mark.parametrize("command", ["fit", "translate", "reproduce"])
def test_each_command_that_trains_writes_curves(cli, job, tiny_vit, tmp_path, command):
    small = "--backbone", tiny_vit, "--size", 28, "--steps", 4, "--batch-size", 4
    arguments = {
        "fit": [job / "catalog", job / "pool", "--recipe", "paper", *small],
        "translate": [job / "test.csv", job / "pool", *small],
        "reproduce": ["abc-table6", "--only", "*/fixmatch/*"],
    }
    assert (
        cli(command, *arguments[command], "-o", tmp_path / "out", "--log-dir", tmp_path / "log").status == 0
    )
    (file,) = (tmp_path / "log").rglob("events.*")
    curve = (
        EventAccumulator(str(file)).Reload().Scalars("classifier_loss" if command == "translate" else "loss")
    )
    assert [event.step for event in curve] == [*range(20 if command == "reproduce" else 4)]
