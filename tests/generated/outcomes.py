"""Runs the step of a seed, and compares what the Recorder makes of it with the truth."""

import contextlib
import inspect
import io
import math
import re
import tempfile
import traceback
import warnings
from dataclasses import dataclass

import lightning as L
import torch

import lightning_xai as xai
from generated.cases import HIDDEN_SHARE, Recipe
from generated.classes import classification, segmentation
from generated.detection import detection
from generated.regression import regression

TASKS = {task.__name__: task for task in (classification, regression, segmentation, detection)}
FAILURES = ["wrong", "false alarm", "crashed"]
KINDS = ["equal", "refused", "contradicted", *FAILURES]


@dataclass
class Outcome:
    seed: int
    recipe: Recipe
    kind: str
    detail: str
    verified: float = math.nan

    def __str__(self):
        pieces = "".join(f"  {name}: {piece}\n" for name, piece in self.recipe.items())
        return f"Seed {self.seed}: {self.kind}\n{pieces}{self.detail}"


def generate(seed):
    recipe = Recipe(seed)
    task = TASKS[recipe.pick("task", [*TASKS, "classification", "regression", "regression", "segmentation"])]
    recipe.chance("hidden", HIDDEN_SHARE)
    torch.manual_seed(seed)
    with torch.no_grad():
        return task(recipe)


def validate(case, folder, callbacks):
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        trainer = L.Trainer(
            default_root_dir=folder,
            callbacks=callbacks,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.validate(case.module, case.loader, verbose=False)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def close(found, true):
    return found is not None and math.isclose(found, true, rel_tol=1e-4, abs_tol=1e-4)


def check_generator(seed):
    """Without our callbacks, the module must run and log what the generator says it does."""
    case = generate(seed)
    with tempfile.TemporaryDirectory() as folder:
        logged = validate(case, folder, [])[case.logged_name]
    # torchmetrics rounds the 101 recall levels to float32, which can cost the precision at one of them.
    slack = 0.0101 if case.scalar == "map_50" else 0
    agrees = close(logged, case.logged_truth) or abs(logged - case.logged_truth) < slack
    assert agrees, f"Seed {seed} logs {logged} and not {case.logged_truth}: {case.recipe}"


def names_an_argument(error):
    arguments = "|".join(inspect.signature(xai.Recorder).parameters)
    return "Recorder" in str(error) and re.search(rf"\b({arguments})=", str(error))


def wrong_samples(case, ledger):
    """Return our value and the true one, for each id at which they differ."""
    if case.recipe["hidden"]:  # where the totals agree by chance, nothing could tell us of the decision
        return {}
    ours = dict(zip(ledger["id"].to_pylist(), ledger[case.column].to_pylist(), strict=True))
    pairs = {index: (ours.get(index), float(true)) for index, true in case.sample_truths.items()}
    return {index: pair for index, pair in pairs.items() if not close(*pair)}


def run(seed):
    case = generate(seed)
    with tempfile.TemporaryDirectory() as folder:
        try:
            scalars = validate(case, folder, [xai.Recorder(previews=0)])
            ours = scalars.get(f"recorder/val/{case.scalar}")
            samples = {} if ours is None else wrong_samples(case, xai.load_run(folder).ledger())
        except Exception as error:
            if isinstance(error, ValueError) and names_an_argument(error):
                return Outcome(seed, case.recipe, "refused", str(error))
            return Outcome(seed, case.recipe, "crashed", traceback.format_exc())
    verified = scalars.get("recorder/val/verified", math.nan)
    if close(ours, case.truth) and not samples:
        kind = "false alarm" if verified == 0 else "equal"
    else:
        kind = "contradicted" if verified == 0 else "wrong"
    detail = (
        f"Our {case.scalar} is {ours}, and the true one {case.truth}. "
        f"The module logs {case.logged_name} = {scalars.get(case.logged_name)}. Verified: {verified}."
    )
    if samples:
        first = dict(list(samples.items())[:3])
        detail += f"\nThe {case.column} of {len(samples)} samples differs. Ours and the true, by id: {first}"
    return Outcome(seed, case.recipe, kind, detail, verified)
