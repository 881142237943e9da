import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Temperature:
    """The Gumbel-softmax temperature falls by `rate` at each decay, from `first` to `lowest`."""

    first: float
    lowest: float
    rate: float

    def after(self, decays: int) -> float:
        return max(self.lowest, self.first * self.rate**decays)

    def at(self, progress: float) -> float:
        """Each level, the lowest included, gets an equal share of a stage whose progress runs from 0 to 1."""
        if self.rate >= 1 or self.first <= self.lowest:
            return self.after(0)
        decays = math.ceil(math.log(self.lowest / self.first, self.rate) - 1e-9)
        return self.after(int(progress * (decays + 1)))
