"""Per-key counts of shows, clicks and age, and the admission and eviction rules that use them."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Float32, Model
from shardwell.protocol.optimizers import NonNegative

# The columns of the counts that are saved and scanned. Only a Paddle table has the last two.
SHOWS, CLICKS, IDLE, DELTA_SCORE, SLOT = range(5)
SHOWS_EVER = -1  # an extra last column for admission by probability: the shows without decay
# A period is the time between two shrinks. IDLE counts the complete periods since the key's last
# push. The first shrink after a push ends only part of a period, and adds this fraction instead.
PAST_A_SHRINK = 0.5
NO_SLOT = -1
INITIAL_COUNTS = np.array([0.0, 0.0, 0.0, 0.0, NO_SLOT, 0.0])
ONE_SHOW = np.array([1, 0, NO_SLOT], np.float32)  # what a push counts for a key by default
COUNT_MAX = 2**24  # in one push, where counts are float32

Fraction = Annotated[float, Field(ge=0, le=1)]
Periods = Annotated[int, Field(ge=0, lt=1 << 22)]


class Counts(Model):
    """Makes a table count each key's shows, clicks and age.

    `shrink` multiplies shows and clicks by `decay`. It then evicts the rows whose score is under
    `min_score`, or that had no push in more than `max_idle` complete periods between shrinks.
    """

    decay: Fraction = 1.0
    min_score: Float32 | None = None
    max_idle: Periods | None = None
    nonclick_weight: NonNegative = 0.1
    click_weight: NonNegative = 1.0

    def score(self, counts: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return each key's score, in float32 so that it reaches thresholds as in Paddle."""
        shows, clicks = counts[:, SHOWS].astype(np.float32), counts[:, CLICKS].astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            score: NDArray[np.float32] = (shows - clicks) * self.nonclick_weight
            return score + clicks * np.float32(self.click_weight)


class AdmitByCount(Model):
    """A key gets its row once it has `count` shows."""

    kind: Literal["count"] = Field(default="count", kw_only=True, repr=False)
    count: Annotated[int, Field(ge=0, lt=1 << 53)]


class AdmitByProbability(Model):
    """Each show admits a key with this probability, drawn from the table's seed and the key."""

    kind: Literal["probability"] = Field(default="probability", kw_only=True, repr=False)
    probability: Fraction


class AdmitByScore(Model):
    """A key gets its row once its score reaches `score`."""

    kind: Literal["score"] = Field(default="score", kw_only=True, repr=False)
    score: Float32


Admission = Annotated[AdmitByCount | AdmitByProbability | AdmitByScore, Field(discriminator="kind")]


def no_counts_error(table: str) -> InvalidInputError:
    return InvalidInputError(
        f"table {table!r} keeps no shows, clicks or age: that takes a sparse spec with counts="
    )
