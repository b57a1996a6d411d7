"""`lightning-xai report`."""

from pathlib import Path

from lightning_xai.dashboard.report import html_report
from lightning_xai.records.names import check_count
from lightning_xai.records.run import load_run


def run_name(log_dir: str) -> str:
    """Return the last two pieces of a path, so that a report does not tell where it was made."""
    pieces = (log_dir if "://" in log_dir else Path(log_dir).resolve().as_posix()).rstrip("/").split("/")
    return "/".join(pieces[-2:])


def main(run: str, output: Path, passes: int) -> None:
    """Write the report."""
    check_count("--passes", passes, 2)
    stored = load_run(run)
    output.write_text(html_report({run_name(run): stored.of_run(stored.last().run)}, passes), "utf-8")
    print(f"Wrote {output}")
