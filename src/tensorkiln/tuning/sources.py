"""Tactic sources: switching families of tactics off, and warning of one that doesn't work."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from tensorkiln.backends.base import FAMILIES
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.tuning.candidates import Candidate

log = logging.getLogger(__name__)


class TacticSources:
    """The tuners of one build share this, so that it warns of each source once."""

    def __init__(self, given: str | Iterable[str] | None = None) -> None:
        """Takes the sources to keep, or changes such as "-resident,+loops". Raises BuildError for anything else."""
        self.switched_off = frozenset(() if given is None else _switched_off(_items(given)))
        self._warned: set[str] = set()

    @property
    def flags(self) -> list[str]:
        changes = ",".join(f"-{name}" for name in sorted(self.switched_off))
        return [f"--tactic-sources={changes}"] if changes else []

    def warn_of_failures(self, tried: Iterable[Candidate]) -> None:
        families: dict[str, list[Candidate]] = {}
        for candidate in tried:
            families.setdefault(candidate.tactic.family, []).append(candidate)
        for name, candidates in families.items():
            if name not in self._warned and all(candidate.failure for candidate in candidates):
                self._warned.add(name)
                log.warning(
                    "Every tactic that was tried from the source %r failed, so the engine may be slower. "
                    "%s leaves them out. For the first, %s",
                    name,
                    option("tactic_sources", f"-{name}"),
                    candidates[0].failure,
                )


def _items(given: object) -> list[str]:
    items = given.split(",") if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [None]
    names = [item for item in items if isinstance(item, str)]
    if len(names) < len(items):
        raise BuildError(f"tactic_sources must be like '-resident,+loops' or ['products', 'loops'], not {given!r}.")
    return [name.strip().lower() for name in names if name.strip()]


def _switched_off(items: list[str]) -> list[str]:
    changes = [item for item in items if item[0] in "+-"]
    if changes and changes != items:
        raise BuildError(
            f"The tactic sources {','.join(items)!r} mix two forms. "
            "Give every name a + or -, or else list only those to keep."
        )
    is_on = dict.fromkeys(FAMILIES, bool(changes))
    for item in items:
        name = item[1:] if changes else item
        if name not in FAMILIES:
            raise BuildError(f"{name!r} is not a tactic source. Choose from {', '.join(FAMILIES)}.")
        is_on[name] = item[0] != "-"
    return [name for name in FAMILIES if not is_on[name]]
