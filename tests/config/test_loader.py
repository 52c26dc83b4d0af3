"""Parsing, overrides and error messages of the config."""

from pathlib import Path

import pytest

from spatialdeconv.config.introspection import iter_settings
from spatialdeconv.config.loader import load_config
from spatialdeconv.errors import UsageError


def load_config_text(directory, text, overrides=None):
    (directory / "study.yaml").write_text(text)
    return load_config(directory / "study.yaml", overrides)


def test_scalars_are_typed_by_schema(tmp_path):
    text = "lambda: {value: 1e-3, grid: [0, 1e2]}\nfit: {learn_profiles: no}\n"
    config = load_config_text(tmp_path, text + "references:\n  1: {path: atlas.h5ad, drop: [no, 010, 1.50]}\n")
    assert (config.lambda_.value, config.lambda_.grid, config.fit.learn_profiles) == (0.001, (0, 100), False)
    assert config.get_reference("1").drop == ("no", "010", "1.50")


def test_paths_are_relative_to_config_file(tmp_path):
    assert load_config_text(tmp_path, "spots: data/slide").spots.path == tmp_path / "data/slide"


def test_keys_and_choices_are_case_insensitive_and_names_keep_case(tmp_path):
    text = "Fit: {Model: Least-Squares}\n"
    text += "graphs: {Custom: {NEIGHBORS: Hex, weights: {Rule: Regions, table: R, column: Auto}}}"
    config = load_config_text(tmp_path, text)
    assert (config.fit.model, config.get_graph("Custom").neighbors) == ("least-squares", "hex")
    assert config.get_graph().weights[0].column == "Auto"


def test_override_preserves_sibling_keys(tmp_path):
    text = "references:\n  a: {path: a.h5ad, label: kind}\n  b: {base: a, drop: T}\nlambda: {value: 3, grid: [1]}"
    config = load_config_text(tmp_path, text, {"references.*.path": "other.h5ad", "lambda.value": "auto"})
    assert config.get_reference("b").base == config.get_reference()
    assert (config.get_reference().path, config.get_reference().label) == (Path.cwd() / "other.h5ad", "kind")
    assert (config.lambda_.value, config.lambda_.grid) == ("auto", (1,))


def test_aliases_and_merge_keys_are_expanded(tmp_path):
    config = load_config_text(tmp_path, "graphs:\n  a: &shared {neighbors: knn, k: 4}\n  b: {<<: *shared, k: 8}")
    assert (config.get_graph("b").neighbors, config.get_graph("b").k) == ("knn", 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlamda: 3", r"line 2: lamda: unknown key. Did you mean 'lambda'\?"),
        ("graphs:\n  g:\n    neighbors: hexx", r"line 3: graphs.g.neighbors: 'hexx' is not .* 'hex'\?"),
        ("graphs: {g: {weights: [{rule: region}]}}", r"graphs.g.weights.0: .* Did you mean 'regions'\?"),
        ("graphs: {g: {weights: [{rule: regions}]}}", "graphs.g.weights.0.table: .*required"),
        ("graphs: {g: {weights: [{rule: distance, scale: -1}]}}", "weights.0.scale: should be greater than 0"),
        ("lambda: -1", "'auto' or a number"),
        ("lambda: {grid: [1, nan]}", "lambda.grid.1: .*finite"),
        ("lambda: {grid: []}", "lambda.grid: .*at least 1"),
        ("references: {atlas: a.h5ad, b: {base: atlass}}", r"references.b.base: .* 'atlas'\?"),
        ("references: {a: {base: b}, b: {base: a}}", "cycle"),
        ("seed: 1\nseed: 2", "line 2: duplicate key 'seed'"),
        ("- spots", "expected `key: value` entries"),
        ("spots: [", "not valid YAML"),
    ],
)
def test_config_error_reports_line_and_key(tmp_path, text, message):
    with pytest.raises(UsageError, match=f"study.yaml.*{message}"):
        load_config_text(tmp_path, text)


OVERSIZED_DOCUMENTS = {
    "file_size": ("#" * 2_000_001, "2,000,000 bytes"),
    "nesting": ("spots: " + "[" * 50_000, "more than 32 levels"),
    "recursive_alias": ("spots: &loop [*loop]", "more than 32 levels"),
    "nested_aliases": (
        "a0: &a0 [x]\n" + "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 9}]\n" for level in range(12)),
        "more than 200,000 values",
    ),
    "aliased_value": (f"spots: [&name {'x' * 100_000}, {'*name,' * 200}]", "10,000,000 characters"),
    "aliased_key": (f"spots: [&name {'x' * 100_000}, {'{*name : 1},' * 200}]", "10,000,000 characters"),
}


@pytest.mark.parametrize("case", OVERSIZED_DOCUMENTS)
def test_oversized_config_is_rejected_with_limit(tmp_path, case):
    text, message = OVERSIZED_DOCUMENTS[case]
    with pytest.raises(UsageError, match=f"study.yaml.*{message}"):
        load_config_text(tmp_path, text)


def test_every_setting_has_description():
    assert [key for key, _, field in iter_settings() if not field.description and not key.endswith(".rule")] == []
