"""Names for what the file has none for."""

from collections.abc import Container


class Names:
    """Hands out names that differ from one another, and from those that are `taken`."""

    def __init__(self, taken: Container[str] = ()) -> None:
        self._taken = taken
        self._counts: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._counts or name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name
