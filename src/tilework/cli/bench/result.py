"""The figures that one case's timings give: rate, share of the limit and ratios to the peers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tilework.cli.bench.race import Timing, Timings
from tilework.cli.cases import Case
from tilework.cli.contenders.limits import LIMITS
from tilework.cli.contenders.ours import Tilework
from tilework.cli.outcome import Failure


@dataclass(frozen=True)
class Result:
    case: Case
    timings: Timings

    @property
    def ours(self) -> Timing | Failure:
        return self.timings[Tilework.name]

    @property
    def is_disturbed(self) -> bool:
        return any(isinstance(timing, Timing) and timing.is_disturbed for timing in self.timings.values())

    @property
    def limit(self) -> tuple[str, float] | None:
        """The limit that binds, and the share of it that Tilework reaches."""
        shares = self._ratios([limit.name for limit in LIMITS])
        return max(shares.items(), key=lambda item: item[1], default=None)

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, Tilework is faster."""
        others = {Tilework.name, *(limit.name for limit in LIMITS)}
        return self._ratios([name for name in self.timings if name not in others])

    def _ratios(self, names: list[str]) -> dict[str, float]:
        ours = self.ours
        return {
            name: timing.seconds / ours.seconds
            for name in names
            if isinstance(timing := self.timings.get(name), Timing) and isinstance(ours, Timing)
        }


def against_fastest(results: Sequence[Result]) -> list[float]:
    """The ratio to the fastest peer, for each case that some peer did."""
    return [min(result.ratios.values()) for result in results if result.ratios]


def geometric_mean(results: Sequence[Result]) -> float | None:
    ratios = against_fastest(results)
    return statistics.geometric_mean(ratios) if ratios else None
