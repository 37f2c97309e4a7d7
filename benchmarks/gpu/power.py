"""The card's power limit. A shared host can lower it in the middle of a run, which slows the contestants unequally."""

import subprocess

_QUERY = ("nvidia-smi", "--query-gpu=enforced.power.limit,power.default_limit", "--format=csv,noheader,nounits")


def limits(uuid: str) -> dict[str, float]:
    """In watts. It is empty where the card does not tell."""
    try:
        answer = subprocess.run([*_QUERY, f"--id=GPU-{uuid}"], capture_output=True, text=True, check=True, timeout=60)
        limit, default = map(float, answer.stdout.split(","))
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {"limit_w": limit, "default_limit_w": default}
