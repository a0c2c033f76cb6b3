"""The commands that describe this installation: encoders, doctor."""

from itertools import chain

from typer import Exit

from slidewise.engine.encoders.presets import PRESETS


def encoders() -> None:
    """List the encoders known by name. Others are timm:NAME, hf:OWNER/REPO or py:MODULE:FUNCTION.

    Example: slidewise encoders
    """
    from slidewise.cli.display import print_table

    rows = (
        (
            p.name,
            p.width,
            f"{p.parameters / 1e6:,.0f} M",
            p.size,
            p.mpp,
            p.licence,
            ("gated" if p.gated else "open") + (", runs code" if p.library == "repository" else ""),
            "yes" if p.verified else "never",
            p.repo + " (a copy)" * (not p.official),
        )
        for p in PRESETS.values()
    )
    print_table(("name", "width", "parameters", "input", "µm/px", "licence", "access", "tested", "weights"), rows)
    print("Tested: whether Slidewise has been run with these real weights and compared with their own library.")


def doctor() -> None:
    """Try every installed back end against the reference, offline, and say what works.

    Example: slidewise doctor
    """
    from slidewise.engine.core.text import printable
    from slidewise.engine.doctor import run_checks
    from slidewise.probes.solvers import trials

    failed = False
    for check in chain(run_checks(), trials.run_checks()):
        print(printable(f"{check.verdict:<8} {check.name:<44} {check.detail}"), flush=True)
        failed |= check.verdict == "FAILED"
    raise Exit(failed)
