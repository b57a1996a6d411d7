"""Real processes on Lightning's own DDP."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kit import dict_loader, evaluate, events, figures, network

import lightning_xai as xai
from lightning_xai.cli import main

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


def launch(scenario, strategy, devices, nodes=1, folder="."):
    """Run the job on each node, and return the exit codes and what they printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, HERE / "distributed_job.py", scenario, strategy, str(devices), str(nodes)]
    shared = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (HERE.parent, HERE.parent / "tasks"))),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    logs = [Path(folder, f"node_{node}.log") for node in range(nodes)]
    processes = []
    for node, log in enumerate(logs):
        with log.open("w") as file:
            environment = shared | {"NODE_RANK": str(node)}
            processes.append(
                subprocess.Popen(
                    command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
                )
            )
    try:
        return [process.wait(240) for process in processes], "".join(log.read_text() for log in logs)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def validations(log_dir):
    return [one for one in xai.load_run(log_dir).passes if one.stage != "train"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    codes, printed = launch("equal", "auto", 1, folder=folder)
    assert codes == [0], printed
    return validations(folder / "logs/1x1")


@pytest.mark.parametrize(
    ("strategy", "devices", "nodes"), [("inference", 2, 1), ("ddp_spawn", 2, 1), ("ddp", 1, 2)]
)
def test_numbers_probes_and_maps_equal_those_of_one_process(alone, strategy, devices, nodes):
    codes, printed = launch("equal", strategy, devices, nodes)
    assert not any(codes), printed
    shared = validations(f"logs/{devices}x{nodes}")
    assert [one.stage for one in shared] == [one.stage for one in alone]
    assert any("saliency/val_odd/drift" in one.scalars for one in shared)
    if strategy == "ddp_spawn":  # the training's signatures have ended with its processes
        scalars = {name: value for name, value in alone[-1].scalars.items() if "training_audit/" not in name}
        alone = [*alone[:-1], replace(alone[-1], scalars=scalars)]
    assert_same(shared, alone, ["id", "label", "prediction"])


def test_every_task_equals_one_process():
    for devices in (1, 2):
        codes, printed = launch("tasks", "", devices)
        assert codes == [0], printed
    for task in ("regression", "segmentation", "detection"):
        alone, shared = (xai.load_run(f"logs/{task}/{devices}x1").passes for devices in (1, 2))
        assert shared[-1].faults == {} and "saliency/val/drift" in shared[-1].scalars
        assert_same(shared, alone, ["id", "label", "correct"])


def assert_same(shared, alone, columns):
    for ours, expected in zip(shared, alone, strict=True):
        scalars = [figures(one.scalars) for one in (ours, expected)]
        assert scalars[0] == pytest.approx(scalars[1], abs=1e-4, nan_ok=True)
        ledgers = [one.ledger().sort_by("id").select(columns) for one in (ours, expected)]
        assert ledgers[0].equals(ledgers[1])
        arrays = ours.arrays()
        for name, values in expected.arrays().items():
            same = (
                np.allclose(arrays[name], values, atol=1e-4, equal_nan=True)
                if values.dtype.kind == "f"
                else None
            )
            assert np.array_equal(arrays[name], values) if same is None else same, name


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_a_failing_gate_fails_every_rank_after_all_is_written(strategy):
    codes, printed = launch("gate", strategy, 2)
    assert codes == [1] and "below min=1.1" in printed
    verdict = json.loads(Path("logs/2x1/xai/verdict.json").read_text())
    assert verdict["finished"] and not verdict["passed"] and verdict["gates"][0]["epoch"] == 0
    assert Path("logs/2x1/checkpoints/last.ckpt").exists()
    assert "fgsm/val/accuracy" in events("logs/2x1").Tags()["scalars"]
    if strategy == "ddp":
        assert Path("failed_0").exists() and Path("failed_1").exists()


def test_closing_passes_run_on_all_ranks_and_every_ranks_value_counts():
    codes, printed = launch("judged", "", 2)
    gates = json.loads(Path("xai/verdict.json").read_text())["gates"]
    assert codes == [1] and [(one["passed"], one["epoch"]) for one in gates] == [
        (True, 0),
        (True, 1),
        (False, 1),
    ], printed
    assert main(["check", ".", "--max", "rank=0.5"]) == 1


def test_a_sharded_model_is_recorded_and_an_explainer_refuses_it():
    codes, printed = launch("sharded", "", 2)
    assert codes == [1] and "Saliency must call the model, which this strategy shards" in printed, printed
    expected = evaluate(network(), dict_loader(23, 5), xai.SliceMetrics("camera")).scalars
    assert figures(xai.load_run("logs/2x1").last().scalars) == pytest.approx(figures(expected), nan_ok=True)


def test_the_audit_and_a_prediction_equal_those_of_one_process():
    for devices in (1, 2):
        codes, printed = launch("audited", "auto", devices)
        assert codes == [0], printed
    one, two = (xai.load_run(f"logs/{devices}x1") for devices in (1, 2))
    for stage, name in (("train", "training_audit/margin"), ("predict", "confidence")):
        assert two.ledger(stage)["id"] == one.ledger(stage)["id"]
        assert two.ledger(stage)[name].to_numpy() == pytest.approx(
            one.ledger(stage)[name].to_numpy(), abs=1e-3
        )
    twins = xai.functional.find_duplicates("logs/2x1").select(["id", "twin_id"]).to_pylist()
    assert sorted(tuple(row.values()) for row in twins) == [(5, 3), (20, 7)]
