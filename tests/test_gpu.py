"""The GPU's path, on a CUDA GPU if there is one and else on a pretend one. They need no download or nbdev."""

import csv
import itertools
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from pretend_gpu import pretend_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel

from abc_cct import Comparator, Recognizer, train_abc, train_cct
from abc_cct.baselines.semi_supervised import VAT, GivenLabels, MixMatch, PiModel
from abc_cct.comparison.adversarial import Translation
from abc_cct.comparison.translate import CONFIGS
from abc_cct.data import augment
from abc_cct.data.turntable import draw_turntable, write_turntable
from abc_cct.learners.batches import Supervised
from abc_cct.learners.fixmatch import FixMatch
from abc_cct.learners.freematch import FreeMatch
from abc_cct.learners.trainer import DivergedError, Trainer
from abc_cct.nets.small import small_convnet
from abc_cct.runtime.checkpoints import Checkpoint
from abc_cct.runtime.randomness import RandomStream
from abc_cct.scenes.finder import FinderConfig
from abc_cct.toys import toy_job, toy_trainer, train, weights_of

DEVICES = ["cuda", "cpu"]
METHODS = [Supervised(), FixMatch(0.3), FreeMatch(), PiModel(), VAT(), MixMatch(), GivenLabels()]


@pytest.fixture(autouse=True)
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))  # Cached features would spare the GPU.
    monkeypatch.delenv("ABC_CCT_PRECISION")  # The GPU runs in its own default precision, the CPU in float32.
    monkeypatch.setattr("abc_cct.runtime.devices.cpu_supports", lambda _: False)
    with nullcontext() if torch.cuda.is_available() else pretend_gpu():
        yield


@contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def steps_never_wait(monkeypatch):
    step = Trainer.step

    def strict(self, fed):
        with waiting_is_an_error(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # No unfused attention either.
            return step(self, fed)

    monkeypatch.setattr(Trainer, "step", strict)


def test_the_check_for_waiting_can_fail(steps_never_wait):
    def impatient(network, batch):
        outcome = Supervised()(network, batch)
        outcome.loss.item()
        return outcome

    with pytest.raises(RuntimeError, match="synchroniz"):
        train(toy_trainer(impatient, 2, device="cuda"))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_a_mixed_precision_step_never_waits_for_the_gpu(steps_never_wait, method, precision):
    trainer = toy_trainer(
        method, 12, norm=True, device="cuda", precision=precision, labeled_batch=2, unlabeled_batch=2
    )
    trainer.step(torch.arange(0))
    first, seen = trainer.optimization.live.trunk[0], set()
    gradients = []
    first.weight.register_hook(gradients.append)
    first.register_forward_hook(lambda _, __, out: seen.add((out.dtype, out.stride(1))))
    train(trainer).check()
    assert (getattr(torch, precision), 1) in seen  # A channel stride of 1 is channels-last.
    assert len(gradients) == 11 and gradients[-1].any()


def test_pixels_that_stay_on_the_host_never_wait_either(steps_never_wait, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    trainer = train(toy_trainer(FixMatch(0.3), 3, device="cuda"))
    assert trainer.pool.squares.is_cpu and (trainer.pseudo_labels >= 0).any()


@pytest.mark.parametrize("form", [torch.as_tensor, list], ids=["tensor", "items"])
def test_train_abc_takes_the_gpu_and_returns_to_the_callers_device(steps_never_wait, tmp_path, form):
    pictures = torch.rand(12, 3, 16, 16)
    call = small_convnet(3), (pictures[:3], torch.arange(3)), form(pictures[3:])
    run, again = (
        train_abc(
            *call,
            method=FreeMatch(),
            steps=20,
            labeled_batch=4,
            unlabeled_batch=4,
            checkpoint=tmp_path / "run",
        )
        for _ in range(2)
    )
    assert run.trainer.pseudo_labels.is_cuda and run.pseudo_labels.is_cpu and len(run.order) == 9
    assert run.network(pictures).equal(again.network(pictures))


def test_a_compiled_step_never_waits_and_makes_the_eager_update(request, monkeypatch):
    def trainer(compiling):
        monkeypatch.setenv("ABC_CCT_COMPILE", compiling)
        return toy_trainer(FixMatch(0, recolor=True), 8, device="cuda", precision="float32")

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        start, eager, compiled = weights_of(trainer("0")), train(trainer("0")), trainer("1")
        for _ in range(4):  # Compiling and recording the CUDA graphs may wait.
            compiled.step(torch.arange(69))
        request.getfixturevalue("steps_never_wait")
        train(compiled)
    assert compiled.compiler.is_on
    assert (weights_of(compiled) - weights_of(eager)).norm() < 0.01 * (weights_of(eager) - start).norm()


@pytest.mark.filterwarnings("ignore:.*has collapsed")
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_train_cct_never_waits_and_returns_to_the_callers_device(monkeypatch, name):
    monkeypatch.setattr(Translation, "_step", waiting_is_an_error()(Translation._step))
    encoder = timm.create_model(name, **{"img_size": 32, "depth": 1} if name == "test_vit" else {})
    pictures = torch.rand(12, 3, 32, 32)  # At 16, a pretend GPU has the CPU's fault: see `sound_compute`.
    labeled = pictures[:4], [0, 1, 0, 1]
    run = train_cct(encoder, labeled, pictures[4:], labeled=labeled, steps=2, batch_size=8)
    assert run.translation.compute.device.type == "cuda" and run.network(pictures, pictures).is_cpu
    assert run.predict(pictures, labeled).shape == (12,)


def test_augmentation_is_the_same_as_on_a_cpu():
    pixels = torch.randint(256, (64, 3, 32, 32)) / 255
    for view in (augment.weak, augment.strong):
        assert (
            view(pixels.cuda(), RandomStream([0])).cpu() - view(pixels, RandomStream([0]))
        ).abs().mean() < 1e-3


@pytest.mark.parametrize(
    "method", [FixMatch(0.3), PiModel(), MixMatch()], ids=lambda each: type(each).__name__
)
def test_the_update_is_the_same_as_on_a_cpu(method):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        on_cpu, on_gpu = (
            weights_of(train(toy_trainer(method, 4, device=each), 2)) for each in ("cpu", "cuda")
        )
    update = on_cpu - weights_of(toy_trainer(method, 4))
    assert (on_gpu - on_cpu).norm() < 0.01 * update.norm()


def test_a_run_moves_from_a_gpu_to_a_cpu():
    on_gpu, on_cpu = (toy_trainer(FixMatch(0.3), 5, norm=True, device=each) for each in ("cuda", "cpu"))
    on_cpu.load_state_dict(train(on_gpu).state_dict())
    assert weights_of(on_cpu).equal(weights_of(on_gpu))


def test_dropout_follows_the_seed_and_leaves_the_random_state_alone():
    def mask_of(seed):
        def drawing(network, batch):
            masks.append(torch.nn.functional.dropout(torch.ones(64, device="cuda")).tolist())
            return Supervised()(network, batch)

        masks = []
        train(toy_trainer(drawing, 2, device="cuda", seed=seed))
        return masks

    before = torch.cuda.get_rng_state()
    assert mask_of(0) == mask_of(0) != mask_of(1) and torch.cuda.get_rng_state().equal(before)


def test_a_non_finite_loss_stops_the_run():
    with pytest.raises(DivergedError):
        train(toy_trainer(FixMatch(), 50, device="cuda", precision="bfloat16", learning_rate=1e9))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A small job on disk. Its photos are cluttered, so patches are used too."""
    write_turntable(draw_turntable(3, views=9, shop=True), folder := tmp_path_factory.mktemp("shop"))
    return folder


class Stopped(Exception):
    pass


@contextmanager
def stopped_at_save(count):
    offer, saves = Checkpoint.offer, itertools.count(1)

    def stop(self, *arguments):
        offer(self, *arguments)
        if next(saves) == count:
            raise Stopped

    with patch.object(Checkpoint, "offer", stop), pytest.raises(Stopped):
        yield


def answers(cli, model, photos, device):
    """Each photo's confidence, which changes smoothly where a label may flip."""
    result = cli("predict", model, photos, "--device", device)
    assert result.status == 0, result.err
    return [float(row["confidence"]) for row in csv.DictReader(result.out.splitlines())]


TRAINED = {
    "finetune": ["--recipe", "finetune"],
    "frozen": ["--recipe", "paper"],
    "published": ["--recipe", "paper", "--backbone", "test_resnet", "--no-pretrained", "--distance", "local"],
}


@pytest.mark.parametrize("recipe", TRAINED)
def test_a_recipe_trains_and_resumes_on_a_gpu_and_serves_on_a_cpu(
    request, cli, shop, tiny_vit, tmp_path, recipe
):
    if recipe != "frozen":  # Its first steps fetch the features of the augmented copies.
        request.getfixturevalue("steps_never_wait")
    fit = ["fit", shop / "catalog.csv", shop / "pool.csv", "-o", model := tmp_path / "model"]
    fit += ["--backbone", tiny_vit, "--size", 28, "--steps", 12, "--batch-size", 2, *TRAINED[recipe]]
    with stopped_at_save(8):
        cli(*fit, "--checkpoint-every", 0)
    resumed = cli(*fit, "--resume")
    assert resumed.status == 0 and "starts at the beginning" not in resumed.err
    np.testing.assert_allclose(*(answers(cli, model, shop / "test", each) for each in DEVICES), atol=0.1)


def test_the_fast_recipe_and_the_commands_on_its_model_run_on_a_gpu(cli, shop, tiny_vit, tmp_path):
    inputs, model = [shop / "catalog.csv", shop / "pool.csv", "--backbone", tiny_vit], tmp_path / "model"
    for command in [
        ["fit", *inputs, "--size", 56, "-o", model],
        ["add", model, shop / "test/0000.jpg"],
        ["update", model, shop / "test"],
        ["review", model, "-o", tmp_path / "questions.csv"],
        ["evaluate", model, shop / "test.csv"],
        *(["rank", *inputs, "--size", 56, "--distance", each] for each in ("global", "patch")),
    ]:
        result = cli(*command)  # The GPU is the default.
        assert result.status == 0, result.err
    np.testing.assert_allclose(*(answers(cli, model, shop / "test", each) for each in DEVICES), atol=0.1)


@pytest.mark.filterwarnings("ignore:no product was found")
def test_products_are_found_on_a_gpu(shop, tiny_vit):
    model = Recognizer(backbone=tiny_vit, size=28, device="cuda")
    model.fit(shop / "catalog.csv", scenes=FinderConfig(composed=1, steps=20))
    assert model.find([shop / "test/0000.jpg"], threshold=0)[0].products


def test_the_frozen_configuration_trains_on_a_gpu_as_on_a_cpu(tiny_vit):
    job, labels = toy_job(), []
    for device in ("cuda", "cpu"):
        model = Recognizer(
            recipe="paper", backbone=tiny_vit, size=28, steps=40, device=device, precision="float32"
        )
        model.fit(job.catalog.pictures, job.catalog.labels, pool=job.pool.pictures)
        labels.append(model.predict(job.test.pictures))
    assert np.mean(labels[0] == labels[1]) > 0.8


def test_reduced_precision_gives_nearly_the_same_features(feature_agreement):
    assert 0.999 < feature_agreement("cuda", "auto") < 1


@pytest.mark.filterwarnings("ignore:.*has collapsed")
@pytest.mark.parametrize("config", ["default", "paper", "released"])
def test_a_translation_never_waits_and_resumes_on_a_gpu_and_serves_on_a_cpu(
    cli, shop, tiny_vit, tmp_path, monkeypatch, config
):
    monkeypatch.setattr(Translation, "_step", waiting_is_an_error()(Translation._step))
    monkeypatch.setitem(CONFIGS, config, replace(CONFIGS[config], head=(32,)))
    translate = ["translate", shop / "test.csv", shop / "pool.csv", "-o", tmp_path / "model"]
    translate += ["--config", config, "--backbone", tiny_vit, "--size", 28, "--steps", 4, "--batch-size", 4]
    with stopped_at_save(3):
        cli(*translate, "--checkpoint-every", 0)
    resumed = cli(*translate, "--resume")
    assert resumed.status == 0 and "starts at the beginning" not in resumed.err
    on_gpu, on_cpu = (Comparator.load(tmp_path / "model", device=each) for each in DEVICES)
    scores = [each.compare(shop / "catalog", shop / "catalog") for each in (on_gpu, on_cpu)]
    np.testing.assert_allclose(*scores, atol=0.05)
    assert len(on_gpu.group(shop / "test", 3)) == len(on_gpu.classify(shop / "test", shop / "catalog.csv"))


@pytest.mark.parametrize("module", ["data.augment", "baselines.semi_supervised"])
def test_a_planted_fault_is_caught_if_a_tensor_is_not_sent(monkeypatch, module):
    monkeypatch.setattr(f"abc_cct.{module}.send", lambda values, device: values)
    train(toy_trainer(MixMatch(), 1, device="cpu"))  # A CPU does not notice.
    with pytest.raises(RuntimeError, match="same device"):
        train(toy_trainer(MixMatch(), 1, device="cuda"))


def test_a_planted_fault_is_caught_if_a_layer_is_left_behind():
    trainer = toy_trainer(Supervised(), 1, device="cuda")
    trainer.optimization.live.head.cpu()
    with pytest.raises(RuntimeError, match="same device"):
        train(trainer)


def test_a_planted_fault_is_caught_if_features_are_not_fetched(monkeypatch, feature_agreement):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    with pytest.raises(TypeError, match="to numpy"):
        feature_agreement("cuda", "auto")
