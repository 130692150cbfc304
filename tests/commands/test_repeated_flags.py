"""A command line loses no value, also of a flag that is given twice."""

import json

import pytest

from megalm.cli import main, parse_arguments
from megalm.commands.evaluate.job import overrides_among
from megalm.commands.parser import Parser
from megalm.dialects.read_config import read_flags
from megalm.errors import UserError
from tests.helpers import ROOT, shared_run, uneven_documents, write_config, write_documents

TINY = str(ROOT / "examples/configs/gpt-tiny.yaml")


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("train --config a.yaml --config b.yaml", "--config"),
        ("check --config a.yaml --world-size 2 --world=4", "--world-size"),
        ("export run --to a --to b", "--to"),
        ("eval run --split test --split validation", "--split"),
        ("data info a --samples 3 --samples 4", "--samples"),
        ("data merge a --to b --output-prefix c", "--output-prefix"),
        ("preprocess --input a --output-prefix b --tokenizer c --tokenizer-model d", "--tokenizer"),
        ("tokenizer --input a --to b --text-key c --text-key d", "--text-key"),
    ],
)
def test_a_flag_with_two_values_is_refused(command, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    error = capsys.readouterr().err.splitlines()[-1]
    assert flag in error and "given twice" in error


def test_a_list_gathers_its_values_and_replaces_its_default():
    parser = Parser()
    parser.add_argument("--keys", nargs="+", default=["text"])
    parser.add_argument("--seed", type=int)
    args = parser.parse_args(["--keys", "a", "b", "--seed", "1", "--keys", "c", "--seed", "01"])
    assert (args.keys, args.seed) == (["a", "b", "c"], 1)
    assert parser.parse_args(["--seed", "2"]).keys == ["text"]


def test_preprocess_writes_a_dataset_for_each_repeated_key(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"title": "One two.", "body": "Three."}) + "\n")
    flags = f"--input {tmp_path}/in.jsonl --output-prefix {tmp_path}/out --tokenizer bytes"
    main(["preprocess", *flags.split(), "--json-keys", "title", "--json-keys", "body"])
    written = sorted(file.name for file in tmp_path.glob("*.bin"))
    assert written == ["out_body_document.bin", "out_title_document.bin"]


def test_check_gives_the_rate_at_each_repeated_update(capsys):
    main(["check", "--config", TINY, "--lr-at", "0,1", "--lr-at", "5", "--json"])
    assert list(json.loads(capsys.readouterr().out)["lr"]) == ["0", "1", "5"]


def test_eval_scores_each_source_as_it_would_alone(tmp_path, capsys):
    def scores(*names):
        capsys.readouterr()
        main(["eval", str(run), *(f"--data={name}" for name in names), "--json"])
        return json.loads(capsys.readouterr().out)

    run = shared_run(write_config(tmp_path, "gpt"))
    one, other = (str(write_documents(tmp_path / f"t{n}", uneven_documents(n, n))) for n in (7, 9))
    both, alone = scores(one, other), [scores(one), scores(other)]
    assert both["sources"] == alone[0]["sources"] | alone[1]["sources"]
    assert both["tokens"] == alone[0]["tokens"] + alone[1]["tokens"]


def test_megatrons_flags_drop_no_list_of_sources():
    flags = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --data-path a --data-path b"
    with pytest.raises(UserError, match="--data-path is given twice"):
        read_flags(flags.split(), "gpt")


def test_the_overrides_of_eval_are_kept_beside_megatrons_flags():
    own = ["eval.tasks=hellaswag", "parallel={tensor: 2}"]
    flags = ["--num-layers", "2", "tokenizer.name=bytes", "data.end_token=x"]
    args = parse_arguments(["eval", "checkpoint", "--family", "gpt", *flags, *own])
    assert (args.overrides, args.flags) == (own, flags)
    assert overrides_among(args.flags) == ["data.end_token=x"]


@pytest.mark.parametrize(
    "command",
    [
        "patch --show text --precision=bf16",
        "patch --show text --batch-bytes=100",
        "patch --show text --encoding=utf-8",
        "patch --show text --no-quoting",
        "patch --show text --shard=0/2",
        "export run --to hub --format meta --shard-gb=5",
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    flag = command.split()[-1].partition("=")[0]
    assert f"does not use {flag}." in capsys.readouterr().err
