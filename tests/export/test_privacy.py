"""What an export tells of its run, and what it does to the files that it finds."""

import json
import shutil

import pytest
import torch

import megalm
from megalm.checkpoint import checksums
from megalm.checkpoint.folder import find_checkpoint
from megalm.export.bundle import Bundle
from megalm.export.card import model_card
from megalm.models.blt.patching.patcher import Patcher
from tests.export.helpers import export
from tests.helpers import ROOT

URL = "https://alice:S3CRET@example.org/S3CRET-link?sig=S3CRET"
PRIVATE = {
    "run": {"dir": "/home/alice/run"},
    "data": {"blend": URL, "test": "/home/alice/test.jsonl", "cache_dir": "/home/alice/cache"},
    "checkpoint": {"copy_to": "s3://alice/copies"},
    "log": {"wandb_project": "alice"},
}


@pytest.fixture
def released(tmp_path):
    """A BLT's checkpoint of the first release, whose configs are full of private places."""
    folder = ROOT / "tests/fixtures/v1/blt/checkpoints/step_00000002"
    folder = shutil.copytree(folder, tmp_path / "step")
    for name, key in (("manifest.json", "config"), ("patcher/entropy_model/config.json", "megalm")):
        record = json.loads((folder / name).read_text())
        for section, values in PRIVATE.items():
            record[key][section] |= values
        (folder / name).write_text(json.dumps(record))
    checksums.seal(folder)
    return folder


def holding(folder, text):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_an_export_names_no_path_and_its_entropy_model_no_run(released, tmp_path):
    folder = export(released, tmp_path / "hub", "--no-check", "--allow-differences")
    for private in ("S3CRET", "alice", "example.org", str(tmp_path)):
        assert not holding(folder, private)
    inner = (folder / "entropy_model/config.json").read_text()
    assert not any(key in inner for key in ("optimizer", "steps", "blend", "dropout"))
    ids = [[1, *range(60, 70)]]
    ours, back = megalm.load(released), megalm.load(folder)
    assert back.online.entropy_model.fingerprint == "010455a09d5ba380"
    assert torch.equal(back.logits(ids), ours.logits(ids))


def test_the_card_names_no_entropy_model_after_the_launch_folder_has_gone(released, tmp_path):
    manifest = json.loads((released / "manifest.json").read_text())
    manifest["started_in"] = str(tmp_path / "gone")
    manifest["config"]["model"]["patching"]["entropy_model"] = "/home/alice/entropy"
    (released / "manifest.json").write_text(json.dumps(manifest))
    checksums.seal(released)
    checkpoint = find_checkpoint(released)
    card = model_card(checkpoint, "blt", None, Bundle({}, []), "fp32")
    assert "patching" in card
    assert "alice" not in card


def test_a_run_does_not_copy_the_secrets_of_an_older_entropy_model(released, tmp_path):
    Patcher.read(released / "patcher").copy_model(tmp_path / "run")
    assert holding(tmp_path / "run", "example.org") == ["config.json"]
    assert not holding(tmp_path / "run", "sig=S3CRET")


def test_overwriting_deletes_only_what_an_export_wrote(released, tmp_path):
    def again():
        return export(
            released, tmp_path / "hub", "--no-check", "--overwrite", "--allow-differences"
        )

    again()
    folder = again()
    aside = tmp_path / "hub.replaced"
    assert not aside.exists()
    mine = ["README.md", "chat_template.jinja", "entropy_model/notes", "pytorch_model.bin"]
    for name in mine:
        (folder / name).write_text("mine")
    again()
    assert not any((folder / name).exists() for name in mine[1:])
    assert [(aside / name).read_text() for name in mine] == ["mine"] * 4
    assert not (aside / "model.safetensors").exists()
