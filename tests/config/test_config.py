"""Reading configs and overrides, and the messages for mistakes in them."""

import json
import re
import runpy

import pytest

import megalm
from megalm import UserError
from megalm.config import Layout, dump_config
from megalm.config.data import parse_blend, parse_split
from megalm.config.messages import known_keys
from megalm.config.paths import expand_path
from megalm.family.spec import spec_classes
from tests.config.helpers import TINY_CONFIG, tiny_config
from tests.helpers import ROOT


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/configs/*")), ids=lambda f: f.name)
def test_shipped_configs_divide_by_two_and_survive_a_round_trip(file, tmp_path):
    interleave = 1 if "small" in file.name else 2
    layout = f"parallel={{tensor: 2, pipeline: 2, interleave: {interleave}}}"
    config = megalm.load_config(file, [layout])
    assert config.run.dir == f"runs/{file.stem}"
    assert Layout.from_config(config, 8).data == 2
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert megalm.load_config(tmp_path / "again.yaml") == config


def test_the_reference_is_up_to_date_and_has_every_key():
    manual = (ROOT / "docs/config.md").read_text()
    assert manual == runpy.run_path(str(ROOT / "tools/config_reference.py"))["page"]()
    keys = {key for family in spec_classes() for key in known_keys(family)}
    keys = {key for key in keys if not key.startswith("phases.model.rope_scaling.")}  # as one row
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert set(re.findall(r"^\| `([\w.]+)` \|", manual, re.MULTILINE)) == leaves


def test_overrides_take_numbers_lists_and_text():
    config = tiny_config(
        "optimizer.lr=3e-4", "data.blend=[1, a, 2, b=c]", "data.split=8,1,1", "run.dir=7"
    )
    assert config.optimizer.lr == 3e-4
    assert [(s.weight, s.name) for s in parse_blend(config.data.blend)] == [(1, "a"), (2, "b=c")]
    assert [float(share) for share in parse_split(config.data.split)] == [0.8, 0.1, 0.1]
    assert config.run.dir == "7"


@pytest.mark.parametrize(
    ("override", "width"),
    [("model.ffn_size=96", 96), ("model.ffn_scale=2", 512), ("model.ffn_multiple=8", 32)],
)
def test_an_override_changes_a_width_that_a_resolved_config_states(tmp_path, override, width):
    config = tiny_config("model={hidden_size: 64, experts: {count: 4, ffn_size: 32}}")
    (tmp_path / "resolved.yaml").write_text(dump_config(config.resolve_defaults(300)))
    model = megalm.load_config(tmp_path / "resolved.yaml", [override]).resolve_defaults(300).model
    assert model.ffn_width == width


@pytest.mark.parametrize("names", ["a_b,c", "[a_b, c]"])
def test_harmless_arguments_need_no_brackets(names):
    assert tiny_config(f"train.init_harmless_args={names}").train.init_harmless_args == ("a_b", "c")


def test_a_null_override_unsets_only_its_own_key():
    assert tiny_config("train.tokens=5000").train.steps is None
    assert tiny_config("train.tokens=null").train.steps == tiny_config().train.steps == 100


@pytest.mark.parametrize("text", ["1e-4", "007", "1.10", "no", "True", "1_0", "2026-01-01", "1:30"])
def test_text_stays_as_it_was_typed_in_overrides_and_files(tmp_path, text):
    file = tmp_path / "a.yaml"
    file.write_text(f"{TINY_CONFIG.read_text()}\nrun:\n  dir: {text}\n")
    configs = [
        tiny_config(f"run.dir={text}"),
        tiny_config(f"run={{dir: {text}}}"),
        megalm.load_config(file),
    ]
    file.write_text(dump_config(configs[0]))
    assert [config.run.dir for config in (*configs, megalm.load_config(file))] == [text] * 4


def test_the_schema_decides_a_values_type(tmp_path):
    texts = "run.dir=runs/exp #2", "data.blend=C# notes: 1.txt", "log.wandb_project='a, b'"
    config = tiny_config(
        *texts, "train={steps: 010, compile: off, stop_after: 1e1}", "eval.batches=null"
    )
    assert (config.run.dir, config.data.blend) == ("runs/exp #2", "C# notes: 1.txt")
    assert (config.log.wandb_project, config.eval.batches) == ("a, b", None)
    assert (config.train.steps, config.train.compile, config.train.stop_after) == (10, False, 10)
    tree = json.dumps(tiny_config("run.dir=here").model_dump()).replace('"here"', "1e-4")
    (tmp_path / "a.json").write_text(tree)
    assert megalm.load_config(tmp_path / "a.json") == tiny_config("run.dir=1e-4")


@pytest.mark.extra
def test_a_blend_of_5000_sources_loads(tmp_path):
    blend = [item for n in range(5000) for item in (n + 0.5, f"source{n}")]
    (tmp_path / "a.yaml").write_text(dump_config(tiny_config(f"data.blend={json.dumps(blend)}")))
    assert megalm.load_config(tmp_path / "a.yaml").data.blend == blend


@pytest.mark.parametrize(
    ("typed", "code"),
    [("sv", "sv"), ("Swedish", "sv"), ("DE", "de"), ("de-DE", "de"), ("no", "no")],
)
def test_a_language_becomes_the_splitters_code(typed, code):
    assert tiny_config(f"data.language={typed}").data.language == code


def test_byte_order_marks_line_ends_case_and_tabs_make_no_difference(tmp_path):
    text = TINY_CONFIG.read_text()
    expected = tiny_config()
    forms = {
        "windows.yaml": "\ufeff" + text.replace("\n", "\r\n"),
        "upper.yml": text.replace("family: gpt", "family: GPT").replace("fp32", "FP32"),
        "empty-section.yaml": text + "\n\nparallel:\n",
        "tabs.JSON": json.dumps(expected.model_dump(), indent="\t"),
    }
    for name, form in forms.items():
        (tmp_path / name).write_bytes(form.encode())
        assert megalm.load_config(tmp_path / name, ["run.dir=runs/gpt-tiny"]) == expected, name


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layer=2", "unknown key model.layer; the nearest known key is model.layers"),
        ("trian.steps=2", "unknown key trian; the nearest known key is train"),
        ("optimizer.kind=muon", "unknown key optimizer.kind; optimizer has name, lr,"),
        ("optimizer.learning_rate=1", "the nearest known key is optimizer.lr"),
        ("train.seq_lenght=8", "the nearest known key is data.seq_length"),
        ("train.lr=0.1", "the nearest known key is optimizer.lr"),
        ("model.sentence_order=true", "it is a setting of bert, and model.family is gpt"),
        ("model.family=t5", "model.family must be one of bert, gpt, blt; got 't5'"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.steps=true", "train.steps: should be a valid integer"),
        ("train.hours=1:30", "train.hours: should be a valid number"),
        ("train.steps=0", "train.steps: should be greater than 0"),
        (
            "train.precision=fp4",
            "train.precision: should be 'fp32', 'bf16', 'fp16' or 'fp8'; got 'fp4'",
        ),
        ("optimizer.lr=nan", "optimizer.lr: should be a finite number"),
        ("model.heads=5", "model.hidden_size (64) must be a multiple of model.heads (5)"),
        ("model.kv_heads=3", "model.heads (4) must be a multiple of model.kv_heads (3)"),
        ("model.max_positions=8", "data.seq_length (64) exceeds model.max_positions (8)"),
        ("data.blend=[1, a, b]", "data.blend: expected a source"),
        ("data.blend=[]", "data.blend: expected a source"),
        ("data.blend=[0, a, 1, b]", "every weight must be above 0"),
        ("data.split=0,1,1", "data.split: expected the shares"),
        ("data.language=klingon", "data.language: expected a language code"),
        ("parallel=2", "parallel is a section of keys"),
        ("train.steps", "An override has the form key=value"),
        ("data.blend=[a", "is not valid YAML"),
    ],
)
def test_a_bad_override_is_named_in_the_error(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tiny_config(override)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"train: {steps: 1}\ntrain: {steps: 2}\n", "duplicate key train"),
        ("a.json", b'{"train": {"steps": 1, "steps": 2}}', "duplicate key steps"),
        ("a.yaml", b"model:\n  family: gpt\n layers: 2\n", "line 3"),
        ("a.yaml", b"model: {family: gpt}\ntrain.steps: 3\n", "write it as nested keys"),
        ("a.yaml", b"", "must hold sections"),
        ("a.yaml", b"- model\n", "must hold sections"),
        ("a.yaml", "model: {}".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_in_the_error(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"(?s){name}.*{message}"):
        megalm.load_config(tmp_path / name)


def test_paths_expand_the_home_folder_and_variables(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("PID", "p7")
    monkeypatch.delenv("UNSET", raising=False)
    assert str(tiny_config("run.dir=~/$PID/${PID}_x").run_dir) == "/home/ada/p7/p7_x"
    with pytest.raises(UserError, match=r"data.blend: .* uses \$UNSET, which is not set"):
        expand_path("/scratch/$UNSET/a", "data.blend")


@pytest.mark.parametrize("warmup", ["warmup_steps=5", "warmup_share=0.1"])
def test_hours_added_to_a_saved_config_leave_its_schedule_in_steps(tmp_path, warmup):
    saved = tmp_path / "config.yaml"
    saved.write_text(dump_config(tiny_config(f"schedule.{warmup}")))
    config = megalm.load_config(saved, ["train.hours=5"])
    assert (config.train.hours, config.schedule.hours) == (5, None)
