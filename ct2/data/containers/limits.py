"""The limits that stop decompression bombs and endlessly nested containers."""

from dataclasses import dataclass

from ct2.errors import CT2Error

MAX_DEPTH = 3
MAX_RATIO = 100  # photos compress less than 10-fold
EXTRA_BYTES = 1 << 30  # for blank pages, which compress 1,000-fold
MEMBER_BYTES = 4096  # charged for each member, which also limits the number of empty ones


class ExpansionError(CT2Error):
    def __init__(self) -> None:
        super().__init__(
            f"refused as a decompression bomb: a file may expand to {MAX_RATIO} times its size "
            f"plus {EXTRA_BYTES >> 30} GB; unpack it if you trust it"
        )


@dataclass
class Budget:
    """The bytes that a container, with the containers in it, may still expand to."""

    remaining: int

    def check(self, size: int) -> None:
        if size > self.remaining:
            raise ExpansionError

    def charge(self, size: int) -> None:
        self.check(size)
        self.remaining -= size
