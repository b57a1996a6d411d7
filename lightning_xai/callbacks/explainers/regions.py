"""How much of the maps lies in the Recorder's named regions."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from lightning_xai.engine.passes import Pass
from lightning_xai.functional.slices.partitions import by_label
from lightning_xai.records.names import escape
from lightning_xai.records.report import Report, Table
from lightning_xai.stats.means import mean_of_defined


def region_report(title: str, current: Pass, figures: Mapping[str, np.ndarray], labels: np.ndarray) -> Report:
    """Return the mean share of a method's maps in each region, overall and by class."""
    report = Report()
    shares = {name: figures[f"region/{escape(name)}"] for name in current.settings.reader.regions}
    if not shares:
        return report
    report.scalars |= {f"region/{escape(name)}": mean_of_defined(values) for name, values in shares.items()}
    classes = by_label(labels, current.task, current.class_names)
    rows = [
        {"class": group, "maps": len(members), "empty": int(figures["empty"][members].sum())}
        | {f"in {name}": mean_of_defined(values[members]) for name, values in shares.items()}
        for group, members in [
            ("all", np.arange(len(labels))),
            *zip(classes.titles, classes.members(), strict=True),
        ]
    ]
    areas = ", ".join(
        f"{name} is {np.mean([float(p.regions[name].float().mean()) for p in current.probes]):.1%}"
        for name in shares
    )
    caption = f"Mean share of the {title} map inside each region ({areas} of the input)."
    within = ", ".join(f"{mean_of_defined(values):.0%} in {name}" for name, values in shares.items())
    report.findings["regions"] = f"{title.partition(' at ')[0]} puts {within} ({areas})."
    report.tables["regions"] = Table(caption, pa.Table.from_pylist(rows))
    return report
