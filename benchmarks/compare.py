"""Time every method against its peer, and print the table of docs/speed.md.

    benchmarks/run [--data FOLDER] [GROUP ...]

FOLDER holds `adult.data.gz` (UCI Adult), `rt-polarity.pos` and `.neg` (sentence polarity v1.0) and
`photos/*.JPEG`. Without it, the groups that need Adult or the reviews are left out, and the photographs are
scikit-image's. Pretrained models are downloaded.
"""

import argparse
import multiprocessing
import os
from importlib import import_module
from pathlib import Path

GROUPS = {
    "overhead": "records",
    "small_sets": "records",
    "slices": "records",
    "gradients": "maps",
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


def run(group, data):
    getattr(import_module(GROUPS[group]), group)(data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group {min(unknown)!r}; choose from {', '.join(GROUPS)}")
    os.environ["TQDM_DISABLE"] = "1"
    print(import_module("harness").HEADER, flush=True)
    for group in arguments.groups or GROUPS:
        if arguments.data or group not in NEED_DATA:
            # A process each, so that one group's memory does not count for the next.
            process = multiprocessing.get_context("spawn").Process(target=run, args=(group, arguments.data))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{group} failed")
