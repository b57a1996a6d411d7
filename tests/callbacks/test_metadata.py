"""Attributes that are joined by id."""

from pathlib import Path

import pandas as pd
import pytest
from kit import evaluate, images, loader, network
from torch.utils.data import DataLoader, StackDataset

import lightning_xai as xai

FRAME = pd.DataFrame(
    {
        "name": ["001", "010", "002", "000"],
        "site": ["Hà Nội", "a, b", None, "NA"],
        "zip": ["0150", "150", "150", "0150"],
        "dose": [0.5, None, 12.25, 3.0],
        "night": [True, False, False, True],
        "label": ["cat", "dog", "cat", "dog"],
    }
)
CLEAN = FRAME.to_csv(index=False)


def ledger(metadata, **options):
    pixels, labels = images(4)
    data = DataLoader(StackDataset(image=pixels, label=labels, name=["000", "001", "002", "010"]), 3)
    recorder = xai.Recorder(ids="name", metadata=metadata, **options)
    return evaluate(network(), data, recorder, xai.SliceMetrics(["site", {"dose": [1]}])).ledgers["val"]


def saved(content):
    Path("meta.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "meta.csv"


@pytest.mark.parametrize(
    "source",
    [
        lambda: FRAME,
        lambda: FRAME.set_index("name"),
        lambda: FRAME.to_parquet("meta.parquet") or Path("meta.parquet"),
        lambda: saved(CLEAN),
        lambda: saved("\ufeff" + CLEAN.replace("\n", "\r\n")),
        lambda: saved(FRAME.to_csv(index=False, sep=";", decimal=",").replace("True", "TRUE")),
        lambda: saved(FRAME.to_csv(sep="\t")),
        lambda: saved("\n" + CLEAN.replace("\n", "\n,,,,,\n\n")),
        lambda: saved(CLEAN.encode("utf-16")),
        lambda: saved("sep=,\n" + CLEAN),
        lambda: saved('Patients by name, 2026\n"Exported, today"\n\n' + CLEAN),
        lambda: saved(CLEAN.replace("name,site,zip,dose", "Name,SITE,zip,Dose")),
        lambda: saved(CLEAN.replace("150,,", "150 , NA,")),
    ],
)
def test_any_form_of_the_table_gives_the_same_columns(source):
    assert ledger(source()).select(["site", "zip", "dose", "night"]).to_pydict() == {
        "site": ["NA", "Hà Nội", None, "a, b"],
        "zip": ["0150", "0150", "150", "150"],
        "dose": [3.0, 0.5, 12.25, None],
        "night": [True, True, False, False],
    }


@pytest.mark.parametrize(
    ("texts", "encoding"),
    [
        (["Zürich", "Genève", "5 € “a”"], "cp1252"),
        (["é", "a", "b"], "cp1252"),
        (["東京", "Łódź", "é"], "utf-8"),
        (["1.1", "1.10", "1.2"], "ascii"),
        (["1.9", "1.10", "1.11"], "ascii"),
        (["250.0", "V58.6", "401.9"], "ascii"),
        (["1e3", "1000", "2"], "ascii"),
    ],
)
def test_texts_stay_as_they_were_saved(texts, encoding):
    content = "ID;site\r\n" + "".join(f"{number};{text}\r\n" for number, text in enumerate(texts))
    recorder = xai.Recorder(metadata=saved(content.encode(encoding)))
    assert evaluate(network(), loader(3), recorder).ledgers["val"]["site"].to_pylist() == texts


def test_dataset_indices_serve_as_ids_and_a_column_as_groups():
    recorder = xai.Recorder(metadata=saved("id,patient\n02,b\n00,a\n01,a\n03,c\n"), groups="patient")
    assert evaluate(network(), loader(3), recorder).ledgers["val"]["group"].to_pylist() == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("\n00", "\n"), "no row for the sample '000'.*leading zeros"),
        (CLEAN + CLEAN.splitlines()[1], "'001' more than once"),
        (CLEAN.replace("name", "file"), "header that has 'name'.*metadata_id"),
        (CLEAN.replace('"a, b"', "a, b"), "Expected 6 columns, got 7: 010"),
        (CLEAN.replace("12.25", '"1,225"'), "'1,225', which can be read in two ways"),
        (CLEAN.replace("12.25", "#DIV/0!"), "error '#DIV/0!'"),
        (CLEAN.splitlines()[0], "has no rows"),
    ],
)
def test_a_file_that_cannot_be_trusted_names_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        ledger(saved(content))
