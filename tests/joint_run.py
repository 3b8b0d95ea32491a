"""In each launched process, runs the folder's commands and trains the toy network: `joint_run.py FOLDER`."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from abc_cct.baselines.semi_supervised import VAT, PiModel
from abc_cct.cli import main
from abc_cct.comparison.adversarial import LoopConfig, Translation
from abc_cct.curriculum.loop import Curriculum
from abc_cct.curriculum.ranking import RankOnce, grow_bags
from abc_cct.curriculum.schedulers import FeedOnPlateau
from abc_cct.learners.fixmatch import FixMatch
from abc_cct.runtime.devices import choose_compute
from abc_cct.toys import toy_task, toy_trainer, train, weights_of


def abc(norm):
    trainer = toy_trainer(FixMatch(0.6), steps=40, norm=norm)
    ranker = RankOnce(lambda: grow_bags(trainer.global_distance(), trainer.labels)[0])
    curriculum = Curriculum(ranker, FeedOnPlateau(0.05, 2), 69, stages=12, warmup=15)
    curriculum.train(trainer, 40)
    history = curriculum.state_dict()["history"]
    return {"weights": weights_of(trainer), "order": curriculum.fed.tolist(), "history": history}


def cct(target):
    vit, domains = toy_task()
    config = LoopConfig(
        blocks=1, head=(16,), steps=6, warmup=0.2, softness=0.2, discriminator_steps=2, learning_rate=0.01
    )
    run = Translation(
        vit, replace(domains, target=getattr(domains, target)), config, choose_compute("cpu", "float32")
    )
    run.train()
    return {"logits": run.held_out_logits()[0], "losses": torch.tensor(run.losses)}


def runs():
    others = {name: train(toy_trainer(method, 8), 4) for name, method in [("pi", PiModel()), ("vat", VAT())]}
    results = {name: {"weights": weights_of(trainer)} for name, trainer in others.items()}
    results |= {f"cct {target}": cct(target) for target in ("taught", "target")}
    return results | {"abc": abc(norm=False), "abc with batch norm": abc(norm=True)}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    for name, command in json.loads((folder / "commands.json").read_text()).items():
        with (folder / f"{name}.{rank}.txt").open("w") as said, redirect_stdout(said):
            assert main(command) == 0, name
    torch.save(runs(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
