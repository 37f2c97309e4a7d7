"""Finding the device that an engine's program runs on, or saying how to get an engine that does."""

from __future__ import annotations

import re
import shlex

from tensorkiln.errors import DeviceError
from tensorkiln.plan.schema import Plan, Target
from tensorkiln.runtime import cpu
from tensorkiln.runtime.cuda import driver
from tensorkiln.runtime.cuda.device import CudaDevice
from tensorkiln.runtime.device import Device

# From Hopper on, kernels use instructions that only their exact architecture has.
_FIRST_EXACT_CAPABILITY = 90


def open_device(plan: Plan, path: str, wanted: str | None, threads: int | None) -> Device:
    """`wanted` is cpu, cuda, cuda:N, or None for the first device that fits."""
    target = plan.programs[0].target
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", wanted or "auto")
    if match is None:
        raise DeviceError(f"{wanted!r} is not a device to run on. Choose cpu, cuda or cuda:N.")

    def refusal(reason: str, device: str) -> DeviceError:
        command = shlex.join(["tensorkiln", "build", plan.model, "-o", path, "--device", device, *plan.build_flags])
        return DeviceError(f"This engine was built for {target.name}. {reason} Rebuild it with:\n  {command}")

    if match[0] != "auto" and not match[0].startswith(target.backend):
        raise refusal(f"It can't run on {wanted}.", match[0])
    if target.backend == "cpu":
        if missing := cpu.missing_features(target.features):
            raise refusal(f"This processor lacks {', '.join(missing)}.", "cpu")
        return cpu.CpuDevice(threads)
    try:
        driver.find_card(0)
    except DeviceError as error:
        raise refusal(str(error), "cpu") from None
    cards = [driver.find_card(int(match[1]))] if match[1] else driver.cards()
    shared_bytes = max((entry.shared_bytes for program in plan.programs for entry in program.entries), default=0)
    for card in cards:
        if _runs_on(target, card.capability) and shared_bytes <= card.shared_bytes:
            driver.require_version(target.driver_version)
            return CudaDevice(card)
    card = cards[0]
    raise refusal(f"It can't run on cuda:{card.ordinal} ({card.name}, sm_{card.capability}).", f"cuda:{card.ordinal}")


def _runs_on(target: Target, capability: int) -> bool:
    """A cubin also runs on later minor versions of its generation."""
    oldest = capability if capability >= _FIRST_EXACT_CAPABILITY else capability // 10 * 10
    return target.architecture in (f"sm_{number}" for number in range(oldest, capability + 1))
