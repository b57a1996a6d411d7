"""A fresh process for each measurement, so that one's memory does not count for the next."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
