"""Rounds of measurements, and their Markdown tables. Progress goes to stderr."""

import os
import platform
import statistics
import sys

import psutil

KIB, MIB = 1024, 1024**2


class BenchError(Exception):
    pass


def machine():
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), "
        f"{psutil.virtual_memory().total / 1024**3:.0f} GiB, Python {platform.python_version()}, "
        f"load average {os.getloadavg()[0]:.1f} at the start."
    )


def progress(text):
    print(text, file=sys.stderr, flush=True)


def percentile(values, rank):
    return sorted(values)[min(len(values) - 1, len(values) * rank // 100)]


def size_name(size):
    return f"{size / MIB:g} MiB" if size >= MIB else f"{size / KIB:g} KiB"


async def in_rounds(rounds, cases, measure):
    """Case -> figure -> median. Cases take turns, so that a noisy spell does not hit only one."""
    runs = {case: [] for case in cases}
    for number in range(rounds):
        for case in reversed(runs) if number % 2 else runs:
            runs[case].append(figures := await measure(*case))
            shown = "; ".join(f"{name} {cell(value)}" for name, value in figures.items())
            progress(f"Round {number + 1}, {' '.join(map(str, case))}: {shown}")
    return {case: _summary(figures) for case, figures in runs.items()}


def _summary(runs):
    # A median would hide the one round that had failures.
    return {
        name: (sum if name == "Failed" else statistics.median)([run[name] for run in runs])
        for name in runs[0]
    }


def cell(value):
    if isinstance(value, str):
        return value
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{1 if abs(value) >= 10 else 2}f}"


def print_table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    print("".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines), flush=True)


def print_results(case_header, results):
    figures = next(iter(results.values()))
    print_table([*case_header, *figures], [[*case, *row.values()] for case, row in results.items()])
