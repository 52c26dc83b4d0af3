"""Measure the false-positive rates and the power of `compare` and `niches` on simulated studies.

A study is one fit of many sections, each from another patient, against a reference with platform factors and errors in
every profile. The abundance of each type is an independent smooth random field, expression has a smooth field per
gene, and counts are overdispersed. The sections of each scenario are tested alone, and as cohorts.

Usage: python benchmarks/group_error_rates.py [--seeds N] [--tissue NAME]...
"""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter

from spatialdeconv import tools
from spatialdeconv.analysis.compare import CompareSample, compare_composition
from spatialdeconv.analysis.niches import NicheSample, find_niches
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.config.groups import NicheSettings
from spatialdeconv.datatypes.containers import Graph

N_GENES = 300
SIDE = 26
ABUNDANCES = np.array([0.12, 0.2, 0.2, 0.15, 0.1, 0.1, 0.08, 0.05])
TYPES = [f"t{index}" for index in range(len(ABUNDANCES))]
GRID = np.column_stack(np.divmod(np.arange(SIDE**2), SIDE)).astype(float)
IS_RIGHT = GRID[:, 0] >= SIDE / 2
# `transfer` moves half of t2 to t0, and `expansion` triples t0, both in the right half.
# `shared` gives t4 and t6 one field.
SECTION_COUNTS = {"null": 12, "transfer": 6, "expansion": 6, "shared": 6}
FIELD_SD = 0.6
PATIENT_SD = 0.25
ALPHA = 0.05


@dataclass(frozen=True)
class Tissue:
    """The size of the spots, and the range of the spatial correlation."""

    depth: int
    cells_per_spot: int
    field_sigma: float  # of the Gaussian kernel, in spots


TISSUES = {"spots": Tissue(2000, 20, 1.5), "long_range": Tissue(2000, 20, 4), "bins": Tissue(150, 2, 2)}


@dataclass(frozen=True)
class Study:
    """The fitted sections of each scenario, and the graph that they all have."""

    sections: dict[str, list[ProportionEstimate]]
    graph: Graph


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale the last axis to a sum of 1."""
    return values / values.sum(axis=-1, keepdims=True)


def simulate_fields(rng: np.random.Generator, sigma: float, n_fields: int) -> np.ndarray:
    """Return smooth fields of unit variance, shape (n_spots, n_fields), cropped so that they do not wrap around."""
    noise = rng.standard_normal((SIDE + 12, SIDE + 12, n_fields), np.float32)
    fields = gaussian_filter(noise, sigma, axes=(0, 1), mode="wrap")[:SIDE, :SIDE]
    return fields.reshape(-1, n_fields) * 2 * np.sqrt(np.pi) * sigma


def simulate_section(rng: np.random.Generator, tissue: Tissue, profiles: np.ndarray, scenario: str) -> sp.csr_matrix:
    """Return counts of shape (n_spots, n_genes). `profiles` has the shape (n_types, n_genes)."""
    fields = simulate_fields(rng, tissue.field_sigma, len(TYPES))
    if scenario == "shared":
        fields[:, 6] = fields[:, 4]
    means = ABUNDANCES * rng.lognormal(0, PATIENT_SD, len(TYPES)) * np.exp(FIELD_SD * fields)
    if scenario == "expansion":
        means[IS_RIGHT, 0] *= 3
    elif scenario == "transfer":
        means[IS_RIGHT, 2] /= 2
        means[IS_RIGHT, 0] += means[IS_RIGHT, 2]
    rates = rng.multinomial(tissue.cells_per_spot, normalize_rows(means)) @ profiles
    rates *= np.exp(0.2 * simulate_fields(rng, tissue.field_sigma, N_GENES))
    rates = normalize_rows(rates) * tissue.depth * rng.lognormal(0, 0.3, (len(GRID), 1))
    return sp.csr_matrix(rng.poisson(rates * rng.gamma(10, 0.1, rates.shape)))


def fit_study(tissue: Tissue, seed: int) -> Study:
    """Simulate the sections of every scenario, and fit them together. Types 2i and 2i + 1 are similar."""
    rng, shape = np.random.default_rng(seed), (len(TYPES), N_GENES)
    effects = rng.normal(0, 1.5, (2, *shape)) * (rng.random((2, *shape)) < [[[0.2]], [[0.12]]])
    profiles = normalize_rows(np.exp(rng.normal(0, 1.2, N_GENES) + effects[0, np.arange(shape[0]) // 2] + effects[1]))
    labels, genes = np.arange(len(TYPES)).repeat(60), pd.DataFrame(index=[f"g{index}" for index in range(N_GENES)])
    cells = pd.DataFrame({"cell_type": np.array(TYPES)[labels]}, np.arange(len(labels)).astype(str))
    reference = tools.summarize_reference(anndata.AnnData(rng.poisson(3000 * profiles[labels]), cells, genes))
    profiles = normalize_rows(profiles * rng.lognormal(0, 0.8, N_GENES) * rng.lognormal(0, 0.3, shape))
    scenarios = np.repeat(list(SECTION_COUNTS), list(SECTION_COUNTS.values()))
    slides = {
        f"p{index}": anndata.AnnData(simulate_section(rng, tissue, profiles, name), var=genes, obsm={"spatial": GRID})
        for index, name in enumerate(scenarios)
    }
    merged = anndata.concat(slides, label="sample", index_unique="_")
    estimate = tools.fit_proportions(merged, reference, sample_column="sample").fit.estimate
    sections: dict[str, list[ProportionEstimate]] = {name: [] for name in SECTION_COUNTS}
    for name, rows in zip(scenarios, np.arange(merged.n_obs).reshape(len(slides), -1), strict=True):
        options = {"spot_columns": dict(zip("xy", GRID.T, strict=True)), "shared_errors": estimate.shared_errors[rows]}
        sections[name].append(
            ProportionEstimate(name, estimate.spots[rows], estimate.types, estimate.proportions[rows], **options)
        )
    return Study(sections, tools.build_graph(slides["p0"]).graph)


def repeat_label(label: object) -> pd.Categorical:
    """Return `label` for every spot of a section."""
    return pd.Categorical.from_codes(np.zeros(len(GRID), int), [str(label)])


def iter_compare_designs(study: Study, scenario: str) -> Iterator[tuple[str, list[CompareSample]]]:
    """Yield the name and samples of each test. Unpaired designs compare right halves with those of null sections."""
    sections, controls = study.sections[scenario], study.sections["null"][::-1]
    halves = pd.Categorical.from_codes(IS_RIGHT.astype(int), ["a", "b"])
    for section in sections:
        yield "one slide", [CompareSample(section, halves)]
    for start in range(0, len(sections), 6):
        yield "6 paired", [CompareSample(sections[i], halves, repeat_label(i)) for i in range(start, start + 6)]
    for n_controls, n_cases, start in ((3, 3, 0), (3, 3, 3), (6, 6, 0), (9, 3, 0)):
        members = [(0, section) for section in controls[start : start + n_controls]]
        members += [(1, section) for section in sections[start : start + n_cases]]
        yield f"{n_controls} vs {n_cases}", [
            CompareSample(section, pd.Categorical.from_codes(np.where(IS_RIGHT, code, -1), ["a", "b"]), repeat_label(i))
            for i, (code, section) in enumerate(members)
        ]  # fmt: skip


def iter_p_values(study: Study, depth: int) -> Iterator[tuple[str, str, str, pd.Series]]:
    """Yield the test, the design, the hypothesis (`null`, `partial null` or `effect`) and the p-values."""
    for scenario, changed_types in (("null", []), ("transfer", ["t0", "t2"]), ("expansion", ["t0"])):
        for design, samples in iter_compare_designs(study, scenario):
            table = compare_composition(samples).contrasts
            is_changed = table["cell_type"].isin(changed_types)
            for test, column in (("difference", "p_value"), ("relative ratio", "ratio_p_value")):
                if scenario == "expansion":
                    yield test, design, "effect", table.loc[is_changed, column]
                if (scenario, test) != ("expansion", "difference"):  # dilution changes every proportion
                    yield test, design, "partial null" if changed_types else "null", table.loc[~is_changed, column]
    for scenario in ("null", "shared"):
        sections = study.sections[scenario]
        samples = [NicheSample(section, study.graph, str(index)) for index, section in enumerate(sections)]
        designs = [("one slide", [sample]) for sample in samples]
        designs += [("6 patients", samples[start : start + 6]) for start in range(0, len(samples), 6)]
        for design, members in designs:
            tests = find_niches(members, NicheSettings(count=2), depth, seed=0).colocation.dropna(subset="p_value")
            for relation, table in tests.groupby("relation"):
                is_changed = (table["type_a"] == "t4") & (table["type_b"] == "t6") & (scenario == "shared")
                yield relation, design, "null" if scenario == "null" else "partial null", table["p_value"][~is_changed]
                yield relation, design, "effect", table["p_value"][is_changed]


def summarize_studies(studies: list[Study], depth: int) -> pd.DataFrame:
    """Return the rejection rates by test and design."""
    records = [(*key, value) for study in studies for *key, values in iter_p_values(study, depth) for value in values]
    table = pd.DataFrame(records, columns=["test", "design", "hypothesis", "p_value"])
    null_p_values = table[table["hypothesis"] == "null"].groupby(["test", "design"])["p_value"]
    rates = (
        (table["p_value"] < ALPHA).groupby([table[key] for key in ("test", "design", "hypothesis")]).mean().unstack()
    )
    return rates.assign(null_at_1_percent=null_p_values.agg(lambda p: (p < 0.01).mean()), n_null=null_p_values.size())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tissue", action="append", choices=TISSUES)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.tissue or TISSUES:
        fitted_studies = [fit_study(TISSUES[name], seed) for seed in range(options.seeds)]
        rejection_rates = summarize_studies(fitted_studies, TISSUES[name].depth)
        print(name, rejection_rates.to_string(float_format="{:.3f}".format), sep="\n")
