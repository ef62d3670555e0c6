"""ML-1M without each user's last item, imported and trained on as a user would."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.processes import ALL_CORES, NEXTITEM, ROOT, build_environment, run_measured

DEFAULT_HOME = ROOT / "build/bench/ml-1m"
ItemSequences = Mapping[str, Sequence[str]]  # each user's items, oldest first


def read_ml1m(data_directory: Path) -> tuple[ItemSequences, dict[str, str]]:
    """Return each user's sequence without its last item, and that last item."""
    sequences = defaultdict(list)
    for line in (data_directory / "ml-1m/ml-1m.txt").read_text().splitlines():
        user, item = line.split()
        sequences[user].append(item)
    return dict(sequences), {user: sequence.pop() for user, sequence in sequences.items()}


def import_sequences(sequences: ItemSequences, env: Mapping[str, str]) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write("user_id,item_id\n")
        file.writelines(
            f"{user},{item}\n" for user, sequence in sequences.items() for item in sequence
        )
        file.flush()
        run_measured(*NEXTITEM, "import", file.name, cores=ALL_CORES, env=env)


def import_and_train(sequences: ItemSequences, home: Path, *options: str) -> float:
    """Return the training time in seconds."""
    import_sequences(sequences, build_environment(home))
    return run_measured(
        *NEXTITEM, "train", *options, cores=ALL_CORES, env=build_environment(home)
    ).seconds
