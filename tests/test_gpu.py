"""These need a CUDA GPU, but no download and no nbdev: `pytest tests/test_gpu.py`."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from abc_cct import Comparator, Recognizer
from abc_cct.comparison.adversarial import Translation
from abc_cct.data import augment
from abc_cct.learners.fixmatch import FixMatch
from abc_cct.learners.label_propagation import GivenLabels
from abc_cct.learners.mixmatch import MixMatch
from abc_cct.learners.pi_model import PiModel
from abc_cct.learners.supervised import Supervised
from abc_cct.learners.toy import toy_job, toy_trainer, train, weights_of
from abc_cct.learners.trainer import DivergedError, Trainer
from abc_cct.learners.vat import VAT
from abc_cct.runtime.dice import Dice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
METHODS = [Supervised(), FixMatch(0.3), PiModel(), VAT(), MixMatch(), GivenLabels()]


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
    trainer = toy_trainer(method, 12, norm=True, device="cuda", precision=precision)
    trainer.step(torch.arange(0))
    first, seen = trainer.descent.live.trunk[0], set()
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


def test_augmentation_is_the_same_as_on_a_cpu():
    pixels = torch.randint(256, (64, 3, 32, 32)) / 255
    for view in (augment.weak, augment.strong):
        assert (view(pixels.cuda(), Dice([0])).cpu() - view(pixels, Dice([0]))).abs().mean() < 1e-3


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


def test_a_non_finite_loss_stops_the_run():
    with pytest.raises(DivergedError):
        train(toy_trainer(FixMatch(), 50, device="cuda", precision="bfloat16", learning_rate=1e9))


@pytest.mark.parametrize("recipe", ["paper", "finetune"])
def test_a_recipe_trains_on_a_gpu_and_serves_on_a_cpu(steps_never_wait, tiny_vit, tmp_path, recipe):
    job = toy_job()
    options = {"pretrained": False} if recipe == "paper" else {"backbone": tiny_vit}
    model = Recognizer(recipe=recipe, size=56, steps=40, batch_size=8, learning_rate=0.001, **options)
    model.fit(
        job.catalog.pictures,
        job.catalog.labels,
        pool=job.pool.pictures,
        checkpoint=tmp_path / "run",
        checkpoint_every=1,
    )
    model.save(tmp_path / "model")
    on_cpu = Recognizer.load(tmp_path / "model", device="cpu", precision="float32")
    assert list(tmp_path.glob("model/network.*"))
    np.testing.assert_allclose(*(each.predict_proba(job.test.pictures) for each in (model, on_cpu)), atol=0.1)


def test_the_frozen_configuration_trains_on_a_gpu_as_on_a_cpu(tiny_vit):
    job, answers = toy_job(), []
    for device in ("cuda", "cpu"):
        model = Recognizer(
            recipe="paper", backbone=tiny_vit, size=56, steps=40, device=device, precision="float32"
        )
        model.fit(job.catalog.pictures, job.catalog.labels, pool=job.pool.pictures)
        answers.append(model.predict(job.test.pictures))
    assert np.mean(answers[0] == answers[1]) > 0.8


def test_reduced_precision_gives_nearly_the_same_features(feature_agreement):
    assert 0.999 < feature_agreement("cuda", "auto") < 1


@pytest.mark.filterwarnings("ignore:.*has collapsed")
@pytest.mark.parametrize("config", ["default", "paper", "released"])
def test_a_comparator_trains_on_a_gpu_without_waiting_and_serves_on_a_cpu(
    tiny_vit, tmp_path, monkeypatch, config
):
    monkeypatch.setattr(Translation, "_step", waiting_is_an_error()(Translation._step))
    job = toy_job()
    model = Comparator(config=config, backbone=tiny_vit, size=56, steps=20, learning_rate=1e-4)
    model.fit(job.test, pool=job.pool.pictures, checkpoint=tmp_path / "run", checkpoint_every=1)
    model.save(tmp_path / "model")
    on_cpu = Comparator.load(tmp_path / "model", device="cpu", precision="float32")
    scores = [each.compare(job.catalog.pictures, job.test.pictures) for each in (model, on_cpu)]
    np.testing.assert_allclose(*scores, atol=0.05)
