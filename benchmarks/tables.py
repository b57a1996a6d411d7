"""Census rows and a 50x50 network on balanced classes, as in the Anchors paper."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)


@dataclass(frozen=True)
class Census:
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
    return Census(list(frame), categories, rows[:cut], rows[cut:], model)
