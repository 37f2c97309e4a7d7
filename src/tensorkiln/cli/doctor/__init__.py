"""`tensorkiln doctor`."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Sequence

import click

from tensorkiln.cli.doctor.findings import CheckResult
from tensorkiln.cli.text import echo

_INDENT = 20


@click.command(short_help="Check that this machine can build and run engines.")
@click.argument("engine_path", metavar="[ENGINE]", required=False)
@click.option("--plugins", multiple=True, metavar="FILE", help="A Python file or plugin library that the engine needs.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for any one check.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(*, engine_path: str | None, plugins: Sequence[str], timeout: int, as_json: bool) -> None:
    """Check that this machine can build and run engines, and whether it can run ENGINE.

    The exit status is 1 if there is a fault. Having no GPU is not one.
    """
    from tensorkiln.cli.doctor.checks import examine  # Other commands run without the compiler.

    findings: list[CheckResult] = []
    for finding in examine(engine_path, plugins, timeout):
        findings.append(finding)
        if not as_json:
            _show(finding)
    faults = [finding.check for finding in findings if finding.status == "fault"]
    if as_json:
        click.echo(json.dumps({"healthy": not faults, "checks": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        echo()
        echo(f"Faults: {', '.join(faults)}." if faults else "No faults.")
    sys.exit(1 if faults else 0)


def _show(finding: CheckResult) -> None:
    first, *others = finding.summary.split("\n")
    echo(f"{finding.status:<6}{finding.check} ".ljust(_INDENT) + first)
    for line in (*others, *finding.files, *(f"Fix: {finding.fix}".split("\n") if finding.fix else ())):
        echo(" " * _INDENT + line)
