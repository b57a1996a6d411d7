"""Time every method against its peer, and write docs/speed.md and the README's table.

    benchmarks/run [--data FOLDER] [GROUP ...]

FOLDER holds `adult.data.gz` (UCI Adult), `rt-polarity.pos` and `.neg` (sentence polarity v1.0) and
`photos/*.JPEG`. Without it, the groups that need Adult or the reviews are left out, and the photographs are
scikit-image's. Pretrained models are downloaded. Only a run of all groups, which takes an hour on two cores,
writes the pages.
"""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import page
from processes import in_own_process

GROUPS = {
    "overhead": "records",
    "small_sets": "records",
    "slices": "records",
    "gradients": "maps",
    "averaged_gradients": "maps",
    "occlusion": "maps",
    "occlusion_elsewhere": "maps",
    "fgsm": "attacks",
    "pgd": "attacks",
    "strong_attack": "robust",
    "three_together": "attacks",
    "lime_images": "surrogates",
    "lime_rows_and_texts": "surrogates",
    "anchors_rows": "rules",
    "anchors_queries": "rules",
    "shap_rows_and_texts": "shapley",
    "shap_images": "shapley",
    "wrong_labels": "audit",
    "audit_cost": "audit",
    "copies": "audit",
    "finder": "records",
    "fixed_cost": "records",
    "growth": "records",
    "memory": "memory",
    "overhead_of_tasks": "tasks",
    "segmentation_slices": "tasks",
    "all_targets": "tasks",
    "growth_of_masks": "tasks",
}
NEED_DATA = ("lime_rows_and_texts", "shap_rows_and_texts", "anchors_rows", "anchors_queries", "wrong_labels")
# Otherwise page faults take up to half of a model's time, and vary by more than the callbacks cost.
STEADY_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
NEED_STEADY_HEAP = ("overhead", "small_sets", "overhead_of_tasks")


def run(group, data):
    getattr(import_module(GROUPS[group]), group)(data)
    return import_module("harness").RESULTS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group {min(unknown)!r}; choose from {', '.join(GROUPS)}")
    os.environ["TQDM_DISABLE"] = "1"
    results = [in_own_process(page.machine)]
    for group in arguments.groups or GROUPS:
        if arguments.data or group not in NEED_DATA:
            with patch.dict(os.environ, STEADY_HEAP if group in NEED_STEADY_HEAP else {}):
                results += in_own_process(run, group, arguments.data)
            page.RESULTS.parent.mkdir(exist_ok=True)
            page.RESULTS.write_text(json.dumps(results, indent=1))
    if arguments.data and not arguments.groups:
        page.write(results)
