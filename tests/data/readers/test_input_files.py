"""Names, globs, folders and URLs give the data files, and no text is left out unnoticed."""

import functools
import http.server
import json
import os
import threading
import zipfile

import fsspec
import pytest

from megalm import UserError
from megalm.data.readers.input_files import list_files
from tests.data.readers.sample_files import (
    FORMS,
    jsonl,
    mds,
    random_texts,
    read,
    save,
    table,
)

TEXTS = random_texts(0)


def test_folders_and_globs_give_their_data_files_or_are_refused(tmp_path):
    folder = tmp_path / "my [set]"
    save(folder / "b.jsonl", jsonl(["2"]), ".gz")
    save(folder / "a.JSONL", jsonl(["1"]))
    save(tmp_path / "blob", jsonl(["3"]))
    (folder / "c").mkdir()
    (folder / "c/link.json").symlink_to(tmp_path / "blob")
    for other in (
        "README.md",
        "state.json",
        "dataset_info.json",
        f"cache-{'0' * 16}.arrow",
        ".hidden.jsonl",
        "x.megalm.json",
        "y.bin",
    ):
        save(folder / other, "?")
    assert read(folder) == ["1", "2", "3"]
    assert read(folder / "c", folder / "a.JSONL") == ["3", "1"]
    assert read(f"{tmp_path}/*/[ab].*") == ["1", "2"]
    for name in ("mixed/a.csv", "twins/a.txt", "dict/train/dataset_info.json"):
        save(tmp_path / name, "")
    assert read(save(tmp_path / "states/state.json", jsonl(["s"])).parent) == ["s"]
    for names, message in [
        ([folder, folder / "a.JSONL"], "twice"),
        ([f"{tmp_path}/*.csv"], "no file matches"),
        ([save(tmp_path / "mixed/notes.txt", "n").parent], "several kinds"),
        ([save(tmp_path / "none/a.pdf", "").parent], "no raw text"),
        ([save(tmp_path / "twins/a.txt", "", ".gz").parent], "lies beside"),
        ([save(tmp_path / "dict/dataset_dict.json", "").parent], "one of them: .*dict/train"),
        ([os.devnull], "a pipe or a device"),
    ]:
        with pytest.raises(UserError, match=message):
            read(*names)


def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    def scandir(path, allowed=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return allowed(path)

    for name in ("a.txt", "locked/b.txt"):
        save(tmp_path / name, "a")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(UserError, match="locked: Permission denied"):
        read(tmp_path)


def test_files_are_read_from_urls(tmp_path):
    file = save(tmp_path / "a.parquet", FORMS["a.parquet"](TEXTS))
    save(tmp_path / "b.csv", table(TEXTS), ".zst")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(file, "in/a.parquet")
    fsspec.filesystem("memory").pipe_file("/urls/a.parquet", file.read_bytes())
    for url in (f"file://{file}", "memory://urls", f"zip://*/*.parquet::{tmp_path}/all.zip"):
        assert read(url) == TEXTS
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert read(f"http://127.0.0.1:{server.server_port}/b.csv.zst?download=1") == TEXTS
            with pytest.raises(UserError, match=r"gone\.csv"):
                read(f"http://127.0.0.1:{server.server_port}/gone.csv")
        finally:
            server.shutdown()
    with pytest.raises(UserError, match="Protocol not known"):
        read("nothing://a/b.jsonl")


def test_an_mds_folder_follows_its_index(tmp_path):
    def entry(name, zipped):
        return {"raw_data": {"basename": name}, "zip_data": zipped and {"basename": name + zipped}}

    save(tmp_path / "train/z.mds", mds(TEXTS[:4]))
    last = save(tmp_path / "train/1/a.mds", mds(TEXTS[4:]), ".zst")
    shards = [entry("z.mds", None), entry("1/a.mds", ".zst")]
    index = save(tmp_path / "train/index.json", json.dumps({"shards": shards}))
    assert read(index.parent) == read(index) == TEXTS
    with pytest.raises(UserError, match=r"Name one of them: .*train"):
        read(tmp_path)
    last.unlink()
    with pytest.raises(UserError, match=r"a\.mds\.zst, which is missing"):
        read(index.parent)


@pytest.mark.parametrize(
    "name", ["README_zh.md", "readme.sv.txt", "LICENSE-DATA.txt", "DATA_LICENSE.md", "NOTICE.txt"]
)
def test_a_description_is_neither_read_nor_left_out_in_silence(tmp_path, caplog, name):
    for folder in ("alone", "records", "texts"):
        save(tmp_path / folder / name, "About")
    save(tmp_path / "records/a.jsonl", jsonl(["a"]))
    save(tmp_path / "texts/z.txt", "z")
    assert read(tmp_path / "alone") == ["About"]
    assert not caplog.text
    assert read(tmp_path / "records") == ["a"]
    assert f"not read as data, such as {tmp_path}/records/{name}" in caplog.text
    with pytest.raises(UserError, match=f"{name} may describe the data"):
        read(tmp_path / "texts")
    assert read(f"{tmp_path}/texts/*") == ["About", "z"]
    assert f"{tmp_path}/texts/{name} is read as data" in caplog.text
    # A run under way goes on with the files that it had.
    assert len(list_files([f"{tmp_path}/texts"], "data.blend")) == 2


def test_a_corpus_file_is_not_taken_for_a_description(tmp_path):
    save(tmp_path / "texts/a.txt", "a")
    assert read(save(tmp_path / "texts/license_plates.txt", "b").parent) == ["a", "b"]
    save(tmp_path / "records/a.jsonl", jsonl(["a"]))
    save(tmp_path / "records/LICENSE_DATA", "About")
    assert read(save(tmp_path / "records/README_1.jsonl", jsonl(["b"])).parent) == ["b", "a"]
    with pytest.raises(UserError, match="several kinds"):
        read(save(tmp_path / "records/LICENSE_PLATES.txt", "ABC 123\n" * 10_000).parent)


@pytest.mark.parametrize("name", ["a.jsonl.1", "part-00001", "b.jsonl.lz4"])
def test_a_folder_passes_over_nothing_that_could_be_data(tmp_path, name):
    for other in ("a.jsonl", "README.rst", "plot.png", "make.py"):
        save(tmp_path / other, jsonl(TEXTS))
    save(tmp_path / name, "")
    assert read(tmp_path) == TEXTS
    save(tmp_path / name, "?")
    with pytest.raises(UserError, match=f"no known format, such as .*{name}"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["", "*"])
def test_two_compressed_copies_are_refused_unless_a_run_is_under_way(tmp_path, name):
    for compression in (".gz", ".xz"):
        save(tmp_path / "a.jsonl", jsonl(["1"]), compression)
    names = [str(tmp_path / name)]
    message = r"a\.jsonl\.gz lies beside .*a\.jsonl\.xz"
    with pytest.raises(UserError, match=message):
        list_files(names, "--input")
    with pytest.raises(UserError, match=message):
        list_files(names, "data.blend", check_folders=True)
    assert len(list_files(names, "data.blend")) == 2
