"""The table of speed results."""

from collections.abc import Iterator
from dataclasses import dataclass


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class ResultRow:
    label: str
    value: float
    unit: str
    reference_label: str = ""
    reference: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.reference is None else self.value / self.reference

    def format_markdown(self) -> str:
        reference = ratio = ""
        if self.reference is not None:
            reference, ratio = (
                f"{self.reference_label}: {_format_number(self.reference)}",
                f"{self.ratio:.2f}x",
            )
        return (
            f"| {self.label} | {_format_number(self.value)} {self.unit} | {reference} | {ratio} |"
        )


HEADER = "| What | nextitem | Reference | Ratio |\n" + "| --- " * 4 + "|"
ResultRows = Iterator[ResultRow]
