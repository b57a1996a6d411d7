"""Tables with a model each. The census has a 50x50 network on balanced classes, as in the Anchors paper."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_digits, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from statsmodels import datasets as statsmodels

COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)


@dataclass(frozen=True)
class Table:
    names: list
    categories: dict
    background: np.ndarray
    held_out: np.ndarray
    model: object


@cache
def census(path):
    frame = pd.read_csv(path, names=COLUMNS.split(), skipinitialspace=True).drop(
        columns=["fnlwgt", "education-num"]
    )
    frame = (
        frame.groupby("income")
        .sample(frame["income"].value_counts().min(), random_state=0)
        .sample(frac=1, random_state=0)
    )
    labels, categories = (frame.pop("income") == ">50K").to_numpy(int), {}
    for index, name in enumerate(frame):
        if not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name], values = pd.factorize(frame[name], sort=True)
            categories[index] = list(values)
    rows, cut = frame.to_numpy(float), len(frame) * 4 // 5
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(categories)),
        remainder=StandardScaler(),
    )
    network = MLPClassifier((50, 50), early_stopping=True, random_state=0)
    model = make_pipeline(encoder, network).fit(rows[:cut], labels[:cut])
    return Table(list(frame), categories, rows[:cut], rows[cut:], model)


def _fitted(rows, labels, categories, size, model=None):
    """Return a table with a background of that size, and a model that was trained on it."""
    order = np.random.default_rng(0).permutation(len(rows))
    rows, labels = np.asarray(rows, float)[order], np.asarray(labels)[order]
    names = {index: [f"c{code}" for code in range(int(rows[:, index].max()) + 1)] for index in categories}
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(names)), remainder=StandardScaler()
    )
    model = (
        MLPClassifier((32,), max_iter=300 if size < 1000 else 15, random_state=0) if model is None else model
    )
    fitted = make_pipeline(encoder, model).fit(rows[:size], labels[:size])
    return Table([f"f{index}" for index in range(rows.shape[1])], names, rows[:size], rows[size:], fitted)


def other_tables():
    """Yield scikit-learn's and statsmodels' tables, and a large one that is made up, each with its name."""
    rows, progress = load_diabetes(return_X_y=True, scaled=False)
    rows[:, 1] -= 1
    yield "diabetes", _fitted(rows, progress > np.median(progress), [1], 150)
    votes = statsmodels.anes96.load_pandas().data.drop(columns="logpopul")
    yield "election study", _fitted(votes.drop(columns="vote"), votes["vote"], [3, 4], 500)
    rows, digits = load_digits(return_X_y=True)
    trees = RandomForestClassifier(30, random_state=0)
    yield "digits", _fitted(np.column_stack([rows[:, 18:46], rows[:, 52] > 8]), digits, [28], 1200, trees)
    health = statsmodels.randhie.load_pandas().data
    yield "health insurance", _fitted(health.drop(columns="mdvis"), health["mdvis"] > 1, [1, 6, 7, 8], 12_000)
    rows, labels = make_classification(70_000, 16, n_informative=6, n_classes=3, random_state=1)
    rows[:, :5] = np.digitize(rows[:, :5], [-1.5, -0.5, 0.5, 1.5])
    yield "made up", _fitted(rows, labels, range(5), 50_000)
