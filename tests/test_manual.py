"""Every link, command, flag, key and file that the manual shows exists."""

import pytest

from tests.helpers import ROOT
from tests.manual.names import bad_commands, bad_yaml, unknown_flags, unknown_keys
from tests.manual.pages import (
    Page,
    broken_links,
    broken_mentions,
    manual_paths,
    missing_files,
    read_page,
    repository_files,
    unlinked_pages,
)

CHECKS = [broken_links, missing_files, bad_commands, unknown_flags, unknown_keys, bad_yaml]


def faults_of(page):
    return [fault for check in CHECKS for fault in check(page)]


def write_page(folder, text):
    (folder / "other.md").write_text(
        "# Other\n\n## The `--to` flag: why?\n\n## Twice\n\n## Twice\n"
    )
    (folder / "page.md").write_text(f"# Page\n\n{text}\n")
    return Page(folder / "page.md")


def sh(command):
    return f"```sh\n{command}\n```"


@pytest.mark.parametrize("path", manual_paths(ROOT), ids=lambda path: path.name)
def test_what_a_page_shows_exists(path):
    assert faults_of(read_page(path)) == []


def test_the_readme_links_to_every_page():
    assert list(unlinked_pages(ROOT)) == []


def test_the_pages_that_the_source_names_exist():
    suffixes = ("", ".py", ".yaml", ".sbatch", ".toml")
    files = [file for file in repository_files() if file.suffix in suffixes]
    faults = [
        f"{file}: {fault}"
        for file in files
        if file.name != "test_manual.py"  # its wrong names are meant
        for fault in broken_mentions((ROOT / file).read_text("utf-8", errors="replace"))
    ]
    assert faults == []


@pytest.mark.parametrize(
    "text",
    [
        "[a](other.md#the---to-flag-why) [b](other.md#twice-1) [c](#page) [d](https://example.org)",
        "`examples/configs/*.yaml`, `cli.py`, `gpt-tiny.yaml` and `tokenizer.json`",
        "`megalm data info --duplicates`, `--num-layers 2` and `phases.0.from_step=3`",
        sh("megalm eval RUN \\\n  --json eval.batches=2 > scores.json  # --no-such-flag"),
        sh("pip install megalm && megalm --help"),
        sh("megalm preprocess --input a --output-prefix b --shard $SLURM_ARRAY_TASK_ID/8"),
        "```yaml\nphases:\n  - from_step: 2\n    data: {seq_length: 8}\n```",
    ],
)
def test_a_right_page_passes(tmp_path, text):
    assert faults_of(write_page(tmp_path, text)) == []


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("[a](gone.md)", "gone.md leads nowhere"),
        ("![a](gone.png)", "gone.png leads nowhere"),
        ("[a](other.md#twice-2)", "#twice-2 leads nowhere"),
        ("| a |\n|---|\n| [a](#other) |", "#other leads nowhere"),
        ("```sh\n# Comment\n```\n[a](#comment)", "#comment leads nowhere"),
        ("`examples/gone.sbatch`", "file examples/gone.sbatch"),
        ("`training/gone.py`", "file training/gone.py"),
        ("`gpt-huge.yaml`", "file gpt-huge.yaml"),
        (sh("python benchmarks/gone.py"), "file benchmarks/gone.py"),
        (sh("megalm fly"), "invalid choice"),
        (sh('A="b\nc"  # it\'s long\nmegalm export RUN'), "required: --to"),
        (sh("cd a && megalm report RUN \\\n  --fast"), "unrecognized arguments: --fast"),
        (sh("srun megalm export RUN --to a --dtype int8"), "invalid choice"),
        (sh("torchrun -m megalm train --config a.yaml trian.steps=1"), "key trian.steps"),
        (sh("megalm check --config a.yaml 'model={depth: 2}'"), "key model.depth"),
        (sh("torchrun examples/pretrain_gpt.py --num-lairs 2"), "flag --num-lairs"),
        (sh("sbatch examples/slurm/train.sbatch run a.yaml parallel.tp=2"), "key parallel.tp"),
        ("`--no-such-flag`", "flag --no-such-flag"),
        ("`megalm report --dedup`", "flag --dedup"),
        ("`megalm fly`", "command megalm fly"),
        ("`train.stepz=3`", "key train.stepz"),
        ("```yaml\ntrain:\n  stepz: 3\n```", "key train.stepz"),
        ("```yaml\nphases:\n  - optimizer: {lr: 1}\n```", "key phases.optimizer.lr"),
        ("```yaml\ntrain: [\n```", "does not parse"),
    ],
)
def test_a_wrong_page_fails(tmp_path, text, fault):
    (found,) = faults_of(write_page(tmp_path, text))
    assert fault in found


def test_a_page_that_the_readme_leaves_out_is_found(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/linked.md").touch()
    (tmp_path / "docs/orphan.md").touch()
    (tmp_path / "README.md").write_text(
        "[a](docs/linked.md#b) [c](CHANGELOG.md) [d](CONTRIBUTING.md)"
    )
    assert list(unlinked_pages(tmp_path)) == ["the README has no link to docs/orphan.md"]


def test_a_wrong_page_in_a_message_is_found():
    message = "See docs/config.md#limits, docs/config.md#gone and docs/gone.md."
    assert list(broken_mentions(message)) == [
        "docs/config.md#gone does not exist",
        "docs/gone.md does not exist",
    ]
