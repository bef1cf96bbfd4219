"""The fcdn-doctor command, which checks the hardware and the installation."""

from __future__ import annotations

import click

from fcdn_edge.cli.common import define_command, print_result


@define_command("fcdn-doctor")
def main(as_json: bool) -> None:
    """Check the hardware and packages, and print a fix for each problem. Exits 1 if there is one.

    \b
    Examples:
      fcdn-doctor
      fcdn-doctor --json
    """
    from fcdn_edge.diagnostics.doctor import run_diagnostics

    diagnosis = run_diagnostics()
    lines = []
    for finding in diagnosis.findings:
        lines.append(f"{finding.subject:<15}{finding.found}")
        if finding.fix:
            lines.append(f"{'':<15}Fix: {finding.fix}")
    print_result(diagnosis, as_json, "\n".join(lines))
    has_problem = any(finding.fix for finding in diagnosis.findings)
    click.get_current_context().exit(1 if has_problem else 0)
