import numpy as np
import pytest

from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.histories import History
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.simulator import simulate_shop
from nextitem.training.bert4rec import optimizers
from nextitem.training.dataset import EventLog
from nextitem.training.pipeline import InsufficientDataError, TrainingOptions, train

CYCLIC_SEQUENCES = [[f"i{(user + step) % 30}" for step in range(25)] for user in range(60)]
# By name: the training sequences, the options, and the expected next item of some histories.
PATTERNS = {
    "one sequence": ([list("ABCDEFGH")] * 20, {}, {"A B": "C", "A B C D": "E", "A B C D E F": "G"}),
    "one sequence, paper preset": (
        [list("ABCDEFGH")] * 20,
        {"preset": "paper", "steps": 250},
        {"A B": "C", "A B C": "D", "A B C D": "E"},
    ),
    "only in the held-out events": (
        [
            [*sequence, f"x{user % 5}", f"y{user % 5}"]
            for user, sequence in enumerate(CYCLIC_SEQUENCES)
        ],
        {"steps": 100},
        {f"i{n + 23} i{n + 24} x{n}": f"y{n}" for n in range(5)},
    ),
    "sequences of two, with a tiny mask rate": (
        [[f"a{user % 5}", f"b{user % 5}"] for user in range(40)],
        {"mask_rate": 1e-6},
        {f"a{n}": f"b{n}" for n in range(5)},
    ),
}


def compute_target_probability(home, expected_by_history):
    """The lowest softmax probability of an expected item, by the network's plain scores alone."""
    registry = LocalRegistry(home)
    recommender = Recommender(registry.open(registry.get_current_version())).create_variant(
        "plain", {}
    )
    queries = [
        Query(History.from_item_ids(history.split()), k=100) for history in expected_by_history
    ]
    return min(
        np.exp(ranking.scores[ranking.item_ids.index(expected)]) / np.exp(ranking.scores).sum()
        for ranking, expected in zip(
            recommender.rank(queries), expected_by_history.values(), strict=True
        )
    )


@pytest.mark.parametrize("name", PATTERNS)
def test_the_network_learns_a_pattern_that_an_untrained_one_misses(
    make_model, tmp_path, monkeypatch, name
):
    sequences, options, expected_by_history = PATTERNS[name]
    manifest = make_model(tmp_path, sequences, **options)
    assert np.isfinite([point.loss for point in manifest.curve]).all()
    assert compute_target_probability(tmp_path, expected_by_history) > 0.6

    for optimizer in optimizers.DefaultOptimizer, optimizers.PaperOptimizer:
        monkeypatch.setattr(optimizer, "step", lambda *_: None)
    make_model(tmp_path, sequences, **options | {"steps": 1})
    assert compute_target_probability(tmp_path, expected_by_history) < 0.5


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_train_on_twenty_short_sequences_with_default_options_serves_the_next_item(
    tmp_path, preset
):
    log, registry = EventLog.from_sequences([list("ABCD")] * 20), LocalRegistry(tmp_path)
    recommender = Recommender(
        registry.open(train(log, registry, TrainingOptions(preset=preset)).version)
    )
    assert recommender.rank([Query(History.from_item_ids("AB"))])[0].item_ids[0] == "C"


@pytest.mark.parametrize(
    "sequences", [[["a", "b"]] * 5, [["a"] * 99], [[str(n)] for n in range(99)]]
)
def test_train_rejects_too_little_data(sequences, tmp_path):
    with pytest.raises(InsufficientDataError, match="needs 2 items, and 20 events"):
        train(EventLog.from_sequences(sequences), LocalRegistry(tmp_path), TrainingOptions())


def test_train_with_one_seed_is_reproducible(tmp_path):
    log, options = (
        simulate_shop(users=60, items=48, events=1200).log,
        TrainingOptions(steps=8, seed=1),
    )
    first, second = (train(log, LocalRegistry(tmp_path), options) for _ in range(2))
    assert (first.checksums, first.report) == (second.checksums, second.report)


def test_train_with_another_seed_gives_another_model(make_model, tmp_path):
    first, second = (make_model(tmp_path, [list("abcdef")] * 9, steps=1, seed=n) for n in (1, 2))
    assert first.checksums != second.checksums


def test_include_seen_follows_the_repeat_share(make_model, tmp_path):
    assert not make_model(tmp_path, [list("abcdef")] * 9, steps=1).include_seen
    assert make_model(tmp_path, [list("abcabd")] * 9, steps=1).include_seen
