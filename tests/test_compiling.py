"""Both papers' steps compile without a graph break, and train as they do in eager mode."""

import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import timm
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parameters_to_vector

from abc_cct import FixMatch, FreeMatch, InputWarning, train_abc, train_cct
from abc_cct.comparison.adversarial import Translation
from abc_cct.comparison.translate import CONFIGS
from abc_cct.data import augment
from abc_cct.nets.backbones import Classifier, load_backbone
from abc_cct.nets.small import small_convnet
from abc_cct.nets.vit import ViT, ViTConfig
from abc_cct.nets.weights import random_weights
from abc_cct.runtime.devices import choose_compute
from abc_cct.runtime.randomness import DrawnAhead, RandomStream
from abc_cct.toys import toy_task

pytestmark = pytest.mark.slow
PICTURES = torch.rand(24, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def compiled_by(backend):
    return patch("torch.compile", partial(torch.compile, backend=backend))


def both_ways(monkeypatch, train, backend="eager"):
    """Return the weights of an eager and a compiled run, and the count of graphs. A fallback is an error."""
    weights, counter = [], CompileCounterWithBackend(backend)
    for setting in "01":
        monkeypatch.setenv("ABC_CCT_COMPILE", setting)
        with compiled_by(counter), warnings.catch_warnings():
            warnings.filterwarnings("error", "the training step cannot be compiled")
            warnings.filterwarnings("ignore", ".*(has collapsed|training ended before)")
            weights.append(parameters_to_vector(each.contiguous() for each in train().parameters()))
    return *weights, counter.frame_count


def abc(network, method):
    catalog, short = (PICTURES[:3], [0, 1, 2]), {"steps": 30, "labeled_batch": 4, "unlabeled_batch": 12}
    return train_abc(
        network, catalog, PICTURES[3:], order="random", method=method, learning_rate=1e-3, **short
    )


def test_abc_has_one_graph_for_its_warm_up_and_one_for_all_its_stages(monkeypatch):
    network = Classifier(load_backbone(random_weights("test_resnet"), 16), 3)
    method = FixMatch(0, recolor=True)
    eager, compiled, graphs = both_ways(monkeypatch, lambda: abc(network, method).network, "aot_eager")
    assert graphs == 2
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=0)


def test_the_static_augmentation_gives_the_eager_copies(monkeypatch):
    pictures = PICTURES.repeat(8, 1, 1, 1)
    eager = augment.strong(pictures, RandomStream([0]))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    static = augment.strong(pictures, DrawnAhead(RandomStream([0]), 10 * len(pictures), pictures.device))
    torch.testing.assert_close(static, eager)


def test_cct_net_has_one_graph_for_its_warm_up_and_one_for_each_turn(monkeypatch):
    config = replace(CONFIGS["released"], blocks=2, head=(8,), steps=6, warmup=0.4, learning_rate=1e-3)
    vit = ViT(ViTConfig(width=16, depth=3, heads=4, mlp_width=32, patch_size=4, image_size=4))

    def train():
        run = Translation(vit, toy_task()[1], config, choose_compute(training=True))
        run.train()
        return run.classifier

    eager, compiled, graphs = both_ways(monkeypatch, train, "aot_eager")
    assert graphs == 3
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=0)


def test_a_vit_from_timm_compiles_too(monkeypatch):
    vit = timm.create_model("test_vit", img_size=16, patch_size=8, depth=1)
    data = (PICTURES[:12], [0, 1] * 6), PICTURES[12:]
    eager, compiled, graphs = both_ways(monkeypatch, lambda: train_cct(vit, *data, steps=3).network)
    assert graphs == 2 and compiled.allclose(eager, atol=1e-4)


def test_a_method_with_state_stays_eager_without_a_warning(monkeypatch):
    network = small_convnet(3)
    eager, compiled, graphs = both_ways(monkeypatch, lambda: abc(network, FreeMatch()).network)
    assert graphs == 0 and compiled.equal(eager)


class Branching(torch.nn.Linear):
    def forward(self, pixels):
        return super().forward(pixels.flatten(1) if pixels.sum() > 0 else -pixels.flatten(1))


class FailsBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, loss: loss.clone())
    backward = staticmethod(lambda *_: 1 / 0)


def failing_backward(graph, _):
    return lambda *inputs: [
        FailsBackward.apply(each) if each.requires_grad else each for each in graph(*inputs)
    ]


@pytest.mark.parametrize("fault", ["a graph break", "the backward pass"])
def test_a_step_that_cannot_be_compiled_warns_once_and_trains_as_in_eager_mode(monkeypatch, fault):
    plain = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    network = Branching(768, 3) if fault == "a graph break" else plain
    eager = abc(network, FixMatch(0))
    monkeypatch.setenv("ABC_CCT_COMPILE", "1")
    with compiled_by(failing_backward), pytest.warns(InputWarning) as said:
        fallen_back = abc(network, FixMatch(0))
    assert ["cannot be compiled" in str(each.message) for each in said] == [True]
    assert fallen_back.history == eager.history
