"""The commands, as a user types them."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest

from megalm.cli import main
from tests.helpers import ROOT, TORCHRUN, metrics, series, write_config

CONFIGS = ROOT / "examples/configs"


def run(command, directory, **environment):
    done = subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.extra
def test_the_demo_learns_and_fills_masks_offline(tmp_path):
    command = [sys.executable, "-m", "megalm", "demo", "train.steps=60"]
    output = run(command, tmp_path, HF_HUB_OFFLINE="1")
    losses = series(tmp_path / "runs/demo", "loss")
    assert losses[-1] < 0.85 * losses[0]
    assert re.search(r"\[MASK\].*\n +-> \S+ \(\d+%\)", output)
    main(["export", str(tmp_path / "runs/demo"), "--to", str(tmp_path / "hub")])
    assert json.loads((tmp_path / "hub/config.json").read_text())["model_type"] == "bert"


@pytest.mark.extra
def test_torchrun_trains_the_tiny_bert_with_no_preparation(tmp_path):
    script = [ROOT / "examples/pretrain_bert.py", "--config", CONFIGS / "bert-tiny.yaml"]
    output = run([*TORCHRUN, "--nproc-per-node=2", *script, "train.steps=20"], tmp_path)
    losses = series(tmp_path / "runs/bert-tiny", "loss")
    assert losses[-1] < losses[0] - 1
    for once in ("Kernels: torch", "Optimizer: AdamW from torch", "step 10/20 | loss", "data 2 x"):
        assert output.count(once) == 1, output
    assert "\x1b" not in output


@pytest.mark.extra
def test_a_launched_program_can_train_twice(tmp_path):
    (tmp_path / "sweep.py").write_text(
        "import sys, megalm\n"
        "for name in 'ab':\n"
        "    megalm.train(megalm.load_config(sys.argv[1], [f'run.dir={name}', 'train.steps=1']))"
    )
    run([*TORCHRUN, "--nproc-per-node=2", "sweep.py", write_config(tmp_path, "gpt")], tmp_path)
    assert series(tmp_path / "a", "eval_loss") == series(tmp_path / "b", "eval_loss") != []


@pytest.mark.extra
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    script = [ROOT / "examples/pretrain_gpt.py", "--config", CONFIGS / "gpt-tiny.yaml"]
    process = subprocess.Popen(
        [sys.executable, *script, "train.steps=6", "log.peak_tflops=0.1"],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        stdout=theirs,
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123
        while True:  # reading fails once the other end has closed
            screen += terminal.read(4096)
    assert process.wait() == 0
    bar = r"━.*6/6.*loss \d\.\d+, .* \| [\d,]+ tokens/s \| MFU [\d.]+% \| 0:00:00 left"
    assert re.search(bar, screen.decode())
    assert [line["step"] for line in metrics(tmp_path / "runs/gpt-tiny")] == [1, 6, 6]


@pytest.mark.extra
def test_a_config_mistake_is_found_without_importing_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(99)")  # `python -m` looks here first
    command = [sys.executable, "-m", "megalm", "train", "--config", CONFIGS / "gpt-tiny.yaml"]
    done = subprocess.run(
        [*command, "data.blend=none"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert done.stderr == (
        "megalm: error: data.blend: there is no file none, and no none.bin with its .idx.\n"
    )


def test_a_familys_script_refuses_another_family(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config", str(write_config(tmp_path, "gpt"))], family="bert")
    assert "model.family is gpt, and this command trains bert" in capsys.readouterr().err


def test_overrides_count_on_both_sides_of_the_config(tmp_path):
    main(
        ["train", "train.steps=2", "--config", str(write_config(tmp_path, "gpt")), "optimizer.lr=0"]
    )
    assert series(tmp_path / "run", "lr") == [0, 0]


def test_an_unknown_flag_is_refused_by_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config", "a.yaml", "--steps=3"])
    assert "unrecognized arguments: --steps=3" in capsys.readouterr().err


def test_help_imports_no_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "megalm", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "export" in done.stdout and "megalm.cli" in done.stderr
    assert not re.search("numpy|pydantic|torch|yaml", done.stderr)


def test_the_examples_are_copied_and_none_is_replaced(tmp_path):
    mine = tmp_path / "configs/gpt-tiny.yaml"
    mine.parent.mkdir()
    mine.write_text("edited")
    main(["examples", "--to", str(tmp_path)])
    assert mine.read_text() == "edited"
    assert {f.name for f in tmp_path.glob("configs/*")} == {f.name for f in CONFIGS.iterdir()}
    assert (tmp_path / "slurm/train.sbatch").exists()
    scripts = {file.name for file in files("megalm.examples").glob("*.py")} - {"__init__.py"}
    assert {file.name for file in tmp_path.glob("*.py")} == scripts


@pytest.mark.extra
def test_the_doctor_tries_a_step_and_a_collective_and_names_a_fix(capsys, monkeypatch):
    main(["doctor"])
    output = capsys.readouterr().out
    assert re.search(r"missing +GPUs .*\n +Fix: ", output)
    assert re.search(r"ok +Collective +an all-reduce of 2 rank\(s\) over gloo", output)
    assert re.search(r"ok +Attention +torch's SDPA\nok +Training step +loss 5\.", output)
    monkeypatch.setattr("megalm.runtime.collective_test._TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("megalm.optim.optimizer.Optimizer.update", lambda *_: True)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert "What failed: Collective, Training step" in capsys.readouterr().err


@pytest.mark.extra
def test_the_doctor_spans_a_launchers_ranks(tmp_path):
    output = run([*TORCHRUN, "--nproc-per-node=3", "-m", "megalm", "doctor"], tmp_path)
    assert output.count("an all-reduce of 3 rank(s)") == output.count("Training step") == 1


@pytest.mark.extra
def test_a_wheel_holds_the_demo_and_the_examples(tmp_path):
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "tests"))
    run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", "./source"], tmp_path
    )
    shutil.rmtree(tmp_path / "source")
    megalm, context = [sys.executable, "-m", "megalm"], str(tmp_path / "site")
    assert context in run(
        [sys.executable, "-c", "import megalm.examples as e; print(e)"],
        tmp_path,
        PYTHONPATH=context,
    )
    run([*megalm, "examples"], tmp_path, PYTHONPATH=context)
    assert len(list(tmp_path.glob("examples/configs/*"))) == len(list(CONFIGS.iterdir()))
    assert "best guesses" in run([*megalm, "demo", "train.steps=2"], tmp_path, PYTHONPATH=context)


def test_output_into_a_closed_pipe_ends_without_a_traceback():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [sys.executable, "-u", "-m", "megalm", "convert", "--config"]
    done = subprocess.run(
        [*command, CONFIGS / "gpt-tiny.yaml"], stdout=writing_end, stderr=subprocess.PIPE, text=True
    )
    os.close(writing_end)
    assert (done.returncode, done.stderr) == (141, "")
