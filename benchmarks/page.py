"""Writes docs/speed.md from `speed.md.in` and a run's results, and the same summary into the README.

After a change to the template alone, `python benchmarks/page.py` writes both again from the last run.
"""

import json
import platform
import re
from pathlib import Path
from string import Template

import cpuinfo
import psutil
import torch

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "benchmarks.json"

# Each method's name in the summary, the pattern of its works' titles, and its peer.
METHODS = (
    ("slice metrics", "Slice metrics", "Fairlearn"),
    ("slice search", "Slice search", "sliceline"),
    ("mean IoU by slice, with intervals", "Intervals of mean IoU", "torchmetrics"),
    ("the same, against a peer that skips the intervals", "Mean IoU", "torchmetrics"),
    ("saliency", "Saliency", "Captum"),
    ("Grad-CAM", "Grad-CAM", "Captum"),
    ("Grad-CAM of several classes or objects", "HiResCAM", "pytorch-grad-cam"),
    ("integrated gradients", "Integrated gradients", "Captum"),
    ("SmoothGrad", "SmoothGrad", "Captum"),
    ("occlusion", "Occlusion", "Captum"),
    ("LIME", "LIME", "lime"),
    ("SHAP, at equal error", "SHAP", "shap"),
    ("Anchors on rows", r"Anchors, \d+ rows", "anchor-exp"),
    ("Anchors on texts and images", r"Anchors, (?!\d+ rows)", "anchor-exp"),
    ("FGSM at four epsilons", "FGSM", "torchattacks"),
    ("PGD-10", "PGD", "torchattacks"),
    ("StrongAttack", "StrongAttack", "AutoAttack"),
    ("saliency, Grad-CAM and FGSM together", "Validation, saliency", "Captum and torchattacks"),
)
HEADERS = {
    "summary": ("Method", "Peer", "Times as fast, as a function", "As a callback"),
    "races": (
        "Work",
        "Through",
        "Ours (s)",
        "Peer",
        "Peer (s)",
        "Ratio",
        "Peak MB, ours / peer",
        "Agreement",
    ),
    "overhead": ("Work", "Plain validation (s)", "With callbacks (s)", "Added", "Added outside the steps"),
    "labels": ("Data", "Wrong labels", "F1", "cleanlab's F1", "Flagged, ours / cleanlab", "Alarm"),
    "figures": ("Measure", "Figure"),
}


def machine():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return {
        "table": "machine",
        "text": f"{psutil.cpu_count()} cores of an {cpuinfo.get_cpu_info()['brand_raw']} with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB and {device}, "
        f"with Python {platform.python_version()} and torch {torch.__version__.partition('+')[0]}",
    }


def _ratio(race):
    return race["theirs"] / race["ours"]


def _rounded(ratio):
    return f"{ratio:.{1 if ratio < 9.95 else 0}f}"


def _range(races, interface):
    ratios = sorted(_ratio(race) for race in races if race["through"].startswith(interface))
    return " to ".join(dict.fromkeys(map(_rounded, ratios[:1] + ratios[-1:])))


def _race_cells(race):
    timings = f"{race['ours']:.3g}", race["peer"], f"{race['theirs']:.3g}", _rounded(_ratio(race))
    return race["work"], race["through"], *timings, race["memory"], race["agreement"]


def _table(name, rows):
    header = HEADERS[name]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def write(results):
    def rows_of(table):
        return [{k: v for k, v in row.items() if k != "table"} for row in results if row["table"] == table]

    races = rows_of("races")
    by_method = [[race for race in races if re.match(pattern, race["work"])] for _, pattern, _ in METHODS]
    if sum(map(len, by_method)) != len(races) or not all(by_method):
        raise SystemExit(
            "Each method needs a result, and each result one method. Run all groups, or see METHODS."
        )
    summary = _table(
        "summary",
        [
            (name, peer, _range(own, "function"), _range(own, "callback"))
            for (name, _, peer), own in zip(METHODS, by_method, strict=True)
        ],
    )
    text = Template((ROOT / "benchmarks" / "speed.md.in").read_text()).substitute(
        {name: _table(name, map(dict.values, rows_of(name))) for name in ("overhead", "labels", "figures")},
        machine=rows_of("machine")[0]["text"],
        summary=summary,
        races=_table("races", [_race_cells(race) for own in by_method for race in own]),
    )
    (ROOT / "docs" / "speed.md").write_text(text)
    readme = ROOT / "README.md"
    readme.write_text(
        re.sub(r"\| Method \| Peer \|.*?(?=\n\n)", summary, readme.read_text(), flags=re.DOTALL)
    )


if __name__ == "__main__":
    write(json.loads(RESULTS.read_text()))
