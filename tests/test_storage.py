"""Files that change, lie elsewhere or are many; and that cost follows the job, not the file."""

import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import documents, flat, opened, prepare, prose, run_training, write_rows

from errors import UserError
from ingest import folders, textfiles
from support import files
from support.files import write_text


def peak_memory(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("content", [bytes(2000), bytes(10)])
def test_a_token_file_that_changes_in_use_is_an_error(content, tmp_path):
    np.ones(1000, "<u2").tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (1, 1))
    dataset = opened(tmp_path / "a.bin").dataset(16)
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match="a.bin has changed while"):
        flat(dataset)


def test_a_changed_prepared_folder_is_refused_and_a_whole_one_is_read_once(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(files, "LARGE", 1000)
    prepare(corpus, tmp_path / "out")
    opened(tmp_path / "out")
    assert capsys.readouterr().err.count("checking") == 1
    np.fromfile(tmp_path / "out/tokens.bin", "<u2")[::-1].tofile(tmp_path / "out/tokens.bin")
    with pytest.raises(UserError, match="damaged"):
        opened(tmp_path / "out")


def test_more_shards_than_file_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    for number in range(1030):
        np.full(2, number % 256, "<u2").tofile(tmp_path / f"{number:04}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        ids = np.concatenate(opened(tmp_path).text.parts)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert ids.tolist() == [n // 2 % 256 for n in range(2060)]


def test_a_token_file_is_never_in_memory_nor_read_past_max_tokens(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(10**8)
    assert peak_memory(lambda: opened(tmp_path / "a.bin")) < 2e7
    with (tmp_path / "a.bin").open("ab") as file:
        file.write(b"\xff\xff")  # no token, which would be refused if it were read
    assert len(opened(tmp_path / "a.bin", max_tokens=1000).text) == 1000


def test_a_text_is_not_read_far_past_max_tokens(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("the cat " * 5_000_000)
    sizes, blocks = [], textfiles.blocks
    monkeypatch.setattr(
        textfiles, "blocks", lambda *a: (sizes.append(len(b)) or b for b in blocks(*a))
    )
    monkeypatch.setattr("support.workers.cores", lambda: 1)
    assert len(opened(tmp_path / "a.txt", max_tokens=1000).text) == 1000
    assert sum(sizes) < 7_000_000


def test_a_long_completion_takes_a_few_times_its_size(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "cat " * 10**6}])
    assert peak_memory(lambda: opened(rows)) < 8 * 4e6


def test_the_cache_keeps_only_what_the_files_are_now(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATGPT_CACHE", str(tmp_path / "cache"))
    for name in "a.txt", "other.txt":
        (tmp_path / name).write_text(prose(99), encoding="utf-8")
    in_use, _ = opened(tmp_path / "a.txt"), opened(tmp_path / "other.txt")
    for words in 100, 101:
        (tmp_path / "a.txt").write_text(prose(words), encoding="utf-8")
        run_training(tmp_path / "a.txt", tmp_path / str(words), tokenizer="bpe:260", steps=1)
    assert len(list(tmp_path.glob("cache/**/tokens.bin"))) == 3  # one is the tokenizer's sample
    assert len(list(tmp_path.glob("cache/**/tokenizer.json"))) == 4
    assert documents(in_use) == [prose(99)]


@pytest.mark.parametrize("kind", ["link", "dangling link", "mount point"])
def test_out_may_be_a_link_or_a_disk_of_its_own(kind, corpus, tmp_path, monkeypatch):
    disk, out, rename = tmp_path / "disk", tmp_path / "out", Path.rename

    def within_a_disk(source, target):  # and, as on Windows, never onto something
        if target.exists() or source.is_relative_to(disk) != target.is_relative_to(disk):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    if kind != "dangling link":
        (disk / "lost+found").mkdir(parents=True)
        monkeypatch.setattr(Path, "rename", within_a_disk)
    out.symlink_to(disk)
    prepare(corpus, disk if kind == "mount point" else out)
    assert len(documents(opened(out))) == 20 and not list(tmp_path.rglob("*.partial"))


def test_a_finished_corpus_outlives_a_failed_rename(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="finished files are in"):
        patch.setattr(Path, "rename", lambda *_: shutil.copy("/no/such", "/no/such"))
        prepare(corpus, tmp_path / "out")
    monkeypatch.setattr(folders, "write_corpus", None)
    prepare(corpus, tmp_path / "out")
    assert len(documents(opened(tmp_path / "out"))) == 20


def test_a_file_is_written_through_its_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "results.json")
    write_text(tmp_path / "link", "{}")
    assert (tmp_path / "results.json").read_text() == "{}"
