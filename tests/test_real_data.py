"""Small slices of the real validation splits. The full runs are `abc-cct reproduce accuracy`."""

from abc_cct import Recognizer
from abc_cct.data.collections import read_labeled


def accuracies(folder, wanted):
    """Without and with the pool, on the products whose label is `wanted`."""

    def part(name):
        labeled = read_labeled(folder / f"{name}.csv")
        pairs = [pair for pair in zip(labeled.pictures, labeled.labels, strict=True) if wanted(pair[1])]
        return zip(*pairs, strict=True)

    pool, _ = part("pool-truth")
    return [Recognizer().fit(*part("catalog"), pool=photos).score(*part("val")) for photos in (None, pool)]


def test_the_pool_tells_ten_toy_cows_apart(real_data):
    alone, with_pool = accuracies(real_data / "splits/eth80", lambda label: label.startswith("cow"))
    assert with_pool >= 0.85 and with_pool > alone + 0.15


def test_shop_photos_of_juice(real_data):
    _, with_pool = accuracies(real_data / "splits/grocery-store", lambda label: "Juice" in label)
    assert with_pool >= 0.85


def test_covers_on_desks_from_their_scans_alone(real_data):
    photos = read_labeled(real_data / "covers/pool-truth.csv").take(range(0, 100, 5))
    assert Recognizer().fit(real_data / "covers/catalog").score(photos) >= 0.9


def test_a_product_that_only_an_answer_names_does_not_take_the_others_photos(real_data):
    catalog, val = (read_labeled(real_data / f"splits/grocery-store/{x}.csv") for x in ("catalog", "val"))
    new, old = val.labels[0], {x for x in catalog.labels if "Juice" in x} - {val.labels[0]}
    model = Recognizer(decide={"keypoints": False, "turns": False}).fit(catalog.only(old))
    before = model.score(val.only(old))
    assert model.update(answers={val.pictures[0]: f"new: {new}"}).score(val.only(old)) > before - 0.2 > 0.3
