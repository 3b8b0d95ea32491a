"""In a random run of edits, saves and loads, no answer is ever lost or disobeyed."""

import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from abc_cct import InputWarning, Recognizer
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast.config import FastConfig

BACKBONE = (
    Path(__file__).with_name("format_2") / "backbone"
)  # So weak that the model seldom agrees by itself.
JOB = draw_turntable(4, views=6)
PHOTOS, COVERS = JOB.pool.pictures, dict(zip(JOB.catalog.labels, JOB.catalog.pictures, strict=True))
photos, names = st.sampled_from(PHOTOS), st.sampled_from([*COVERS])


class Shop(RuleBasedStateMachine):
    """Beside the model it keeps its own list of what was said: a product, or the products ruled out."""

    def __init__(self, config):
        super().__init__()
        self.folder, self.said, self.shelved = tempfile.TemporaryDirectory(), {}, set()
        self.catalog = {*JOB.catalog.labels[:2]}
        self.model = Recognizer(backbone=BACKBONE, size=16, config=config).fit(
            JOB.catalog.only(self.catalog), pool=PHOTOS[::3]
        )

    @property
    def products(self):
        named = (each for photo, each in self.said.items() if photo not in self.shelved)
        return self.catalog | {each for each in named if isinstance(each, str)}

    def unshelve(self):
        self.shelved = {photo for photo in self.shelved if self.said[photo] not in self.products}

    @rule(pool=st.lists(photos, min_size=1, max_size=8))
    def update(self, pool):
        self.model.update(pool)

    @rule(answers=st.dictionaries(photos, names | st.sampled_from([None, "?"]), min_size=1, max_size=5))
    def answer(self, answers):
        self.model.update(answers={x: y if y in (None, "?") else f"new: {y}" for x, y in answers.items()})
        self.said = {photo: each for photo, each in (self.said | answers).items() if each != "?"}
        self.shelved -= answers.keys()
        self.said |= {photo: frozenset(self.products) for photo, each in answers.items() if each is None}
        self.unshelve()

    @precondition(lambda self: len(self.catalog) < len(COVERS))
    @rule(data=st.data())
    def add(self, data):
        product = data.draw(st.sampled_from(sorted(COVERS.keys() - self.catalog)))
        self.model.add([COVERS[product]], [product])
        self.catalog.add(product)
        self.unshelve()

    @precondition(lambda self: len(self.products) > 1)
    @rule(data=st.data())
    def remove(self, data):
        product = data.draw(st.sampled_from(sorted(self.products)))
        if self.catalog == {product}:
            return
        self.model.remove(product)
        self.catalog.discard(product)
        self.shelved |= {photo for photo, each in self.said.items() if each == product}

    @rule()
    def save_and_load(self):
        self.model.save(self.folder.name)
        self.model = Recognizer.load(self.folder.name)

    @invariant()
    def every_answer_holds(self):
        assert {*self.model.classes_} == self.products
        for answer, result in zip(self.said.values(), self.model.recognize([*self.said]), strict=True):
            if isinstance(answer, frozenset):
                assert not result.known or result.label not in answer
            elif answer in self.products:
                assert (result.label, result.known) == (answer, True)

    def teardown(self):
        self.folder.cleanup()


@pytest.mark.parametrize("room", [4, 4000])
def test_no_answer_is_lost_or_disobeyed(room):
    config = FastConfig(memory_photos=room, memory_each=1)
    runs = settings(
        max_examples=10,
        stateful_step_count=15,
        deadline=None,
        database=None,
        suppress_health_check=[*HealthCheck],
    )
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        run_state_machine_as_test(seed(room)(lambda: Shop(config)), settings=runs)
