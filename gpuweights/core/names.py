"""Rules about tensor names."""


def is_step_counter(name: str) -> bool:
    """Return whether `name` is batch norm's count of training steps, which overflows float16."""
    return name.partition("#")[0].endswith("num_batches_tracked")


class NameDeduplicator:
    """Appends a suffix to each repeat of a name: `w`, `w#2`, `w#3`."""

    def __init__(self) -> None:
        self._last_suffix: dict[str, int] = {}

    def _find_unused(self, stored_name: str) -> tuple[str, int]:
        name, suffix = stored_name, self._last_suffix.get(stored_name, 1)
        while name in self._last_suffix:
            suffix += 1
            name = f"{stored_name}#{suffix}"
        return name, suffix

    def make_unique(self, stored_name: str) -> str:
        """Return the name of a file's next tensor, which is stored as `stored_name`."""
        if stored_name not in self._last_suffix:
            self._last_suffix[stored_name] = 1
            return stored_name
        name, self._last_suffix[stored_name] = self._find_unused(stored_name)
        self._last_suffix[name] = 1
        return name

    def make_stored_name(self, name: str) -> str:
        """Invert `make_unique`: return the name to store so the next tensor loads as `name`."""
        base = name.rpartition("#")[0]
        stored_name = base if base and self._find_unused(base)[0] == name else name
        self.make_unique(stored_name)
        return stored_name
