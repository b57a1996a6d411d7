"""The `lightning-xai` command. Exit codes: 0 done or passed, 1 a gate failed, 2 an error."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

FAILED, ERROR = 1, 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-xai", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *runs: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=summary, description=summary)
        for run in runs:
            one.add_argument(run.lower(), metavar=run, help="a Trainer's log directory")
        return one

    report = command("report", "Write a run as one HTML file.", "RUN")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    report.add_argument("--passes", type=int, default=6, help="passes to include per stage (default: 6)")

    compare = command(
        "compare", "Pair the errors of two runs, overall, by slice and by condition.", "RUN_A", "RUN_B"
    )
    compare.add_argument(
        "--format", choices=("text", "markdown", "json", "html"), help="default: by --output, or text"
    )
    compare.add_argument("-o", "--output", type=Path, help="default: print it")

    check = command("check", "Judge gates on the final weights of a run.", "RUN")
    for flag, meaning in (
        ("--min", "the lowest value that passes"),
        ("--max", "the highest"),
        ("--max-drop", "how far below the baseline it may be"),
        ("--max-rise", "how far above it"),
    ):
        check.add_argument(flag, action="append", default=[], metavar="SCALAR=LIMIT", help=meaning)
    check.add_argument("--config", type=Path, help="a YAML file of gates, or LightningCLI's")
    check.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="RUN",
        help="a run that changes count from; may be repeated",
    )
    check.add_argument("--alpha", type=float, help="fail only on a change that is significant at this level")
    check.add_argument("--weights", choices=("last", "best"), help="which to judge (default: last)")
    check.add_argument("--unfinished", action="store_true", help="judge a run that has not ended well")
    check.add_argument("--junit", type=Path, metavar="FILE", help="write JUnit XML")
    check.add_argument("--summary", type=Path, metavar="FILE", help="append a Markdown summary")

    export = command("export", "Write a pass's ledger, scalars and tables as CSV files.", "RUN")
    export.add_argument(
        "-o", "--output", type=Path, default=Path("export"), help="a folder (default: export)"
    )
    export.add_argument("--epoch", type=int, help="default: the last")
    for one in (compare, export):
        one.add_argument("--stage", help="such as val or test (default: that of the last pass)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit code."""
    options = vars(_parser().parse_args(arguments))
    try:
        passed = import_module(f"lightning_xai.commands.{options.pop('command')}").main(**options)
    except (ValueError, OSError) as error:
        print(f"lightning-xai: {error}", file=sys.stderr)
        return ERROR
    except Exception:  # Python's own exit code for this is that of a failed gate
        traceback.print_exc()
        return ERROR
    return FAILED if passed is False else 0
