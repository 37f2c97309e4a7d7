"""The PTX of programmatic dependent launch. A kernel's parameter `waits` says what it does; see `base.WAITS`."""

from __future__ import annotations

from tensorkiln.backends.base import LEADS

_WAIT = "setp.ne.u32 waits, $1, 0; @waits griddepcontrol.wait;"
WAIT = f"{{ .reg .pred waits; {_WAIT} }}"
"""For the launch before to end, unless its operand is 0."""
START = (
    f"{{ .reg .pred waits; setp.eq.u32 waits, $1, {LEADS}; @waits griddepcontrol.launch_dependents; "
    f"setp.eq.u32 waits, $2, 0; @waits fence.acquire.gpu; {_WAIT} }}"
)
"""The same at a kernel's start, with `waits` as a second operand. One that never waits must still drop stale lines."""
