"""megalm copes with many ranks, sources and documents. The tests count work, and never time it."""

import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

import megalm
from megalm import UserError, doctor
from megalm.config import Layout
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.guarded_file import GuardedFile
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import Component, Mixture
from megalm.data.sampling.order import Interleaving
from megalm.models.bert import samples
from megalm.parallel.groups import require_agreement
from megalm.runtime import open_files, rendezvous
from megalm.runtime.coordinator import Coordinator
from megalm.training.data import source_split
from megalm.training.prepare import prepare
from tests.data.sampling.fake_samples import Numbers
from tests.helpers import corpus_of, write_config
from tests.ranks import run_ranks


def on_coordinators(size, work):
    """Run `work` on a coordinator for each rank. Return the results, and the store's key count.

    They share torch's TCP store, which is the one that limits a request's size.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ThreadPoolExecutor(size) as threads:
        coordinators = [Coordinator(store.clone(), rank, size) for rank in range(size)]
        return list(threads.map(work, coordinators)), store.num_keys()


def test_coordinator_gathers_more_than_the_store_takes_at_once():
    values = [b"a" * (3 << 20), b"b" * (9 << 20), b""]
    results, keys = on_coordinators(
        3, lambda t: (t.gather(values[t.rank]) == values, t.gather(t.rank))
    )
    assert results == [(True, [0, 1, 2])] * 3
    assert keys == on_coordinators(3, lambda coordinator: coordinator.gather(0))[1]


@pytest.mark.extra
def test_coordinator_closes_while_a_thread_waits_for_another_rank():
    def work(coordinator):
        if coordinator.rank:
            has_closed = closed.wait(30)
            coordinator.gather(1)
            return has_closed
        waiting = threading.Thread(target=coordinator.gather, args=(0,))
        waiting.start()
        time.sleep(0.2)
        coordinator.close()
        closed.set()
        return waiting.join()

    closed = threading.Event()
    assert on_coordinators(2, work)[0] == [None, True]


def test_ranks_compare_digests_and_name_the_source_that_differs():
    identity = [{"fingerprint": n} for n in range(5000)]
    sent = []

    def gather(value):
        sent.append(value)
        return [value]

    require_agreement(SimpleNamespace(gather=gather), identity, "")
    assert list(map(len, sent)) == [32]

    def compare(coordinator):
        ranks_identity = (
            [*identity[:-1], {"fingerprint": -1}] if coordinator.rank == 2 else identity
        )
        with pytest.raises(UserError) as refusal:
            require_agreement(coordinator, ranks_identity, "the data")
        return str(refusal.value).partition(". ")[0]

    expected = "Ranks 0 and 2 disagree on the data, in item 5000: {'fingerprint': 4999} against "
    assert on_coordinators(3, compare)[0] == [expected + "{'fingerprint': -1}"] * 3


def limit_after_meeting(ranks, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    os.environ["WORLD_SIZE"] = str(ranks)
    try:
        rendezvous.new_store()
    except UserError as error:
        return str(error)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@pytest.mark.extra
def test_limit_on_open_files_is_raised_or_else_reported():
    assert run_ranks(1, limit_after_meeting, 100, 1024) == [1024]
    (refusal,) = run_ranks(1, limit_after_meeting, 250, 1024)
    assert "250 ranks need at least 1,628 open files" in refusal and "ulimit" in refusal


def test_the_limit_of_a_launcher_that_hosts_the_store_is_raised(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    waiting = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE) as launcher:
        resource.prlimit(launcher.pid, resource.RLIMIT_NOFILE, (256, 1024))
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        open_files.raise_open_file_limit()
        assert resource.prlimit(launcher.pid, resource.RLIMIT_NOFILE) == (1024, 1024)


def read_under_a_hard_limit(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    corpora = [corpus_of(folder, [[[n, 1]]], f"s{n}") for n in range(220)]
    large = [
        c.cached_array("large", [], lambda: np.arange(20_000).reshape(2, -1).T) for c in corpora
    ]
    assert all(array[-1].tolist() == [9999, 19_999] for array in large)
    return [int(corpus.read(0, 2)[0]) for corpus in corpora]


@pytest.mark.extra
def test_more_sources_are_read_than_files_may_be_open(tmp_path):
    assert run_ranks(1, read_under_a_hard_limit, tmp_path) == [list(range(220))]


def collective_without_gloo():
    def new_group(*arguments, real=dist.new_group, **options):
        if options.get("backend") == "gloo":
            dist.barrier()  # or this rank would close groups that the other is still joining
            raise RuntimeError("connectFullMesh failed")
        return real(*arguments, **options)

    dist.new_group = new_group
    coordinator = Coordinator.for_all_ranks()
    return doctor._run_check("Collective", lambda: doctor._check_collectives(coordinator), "")[0]


@pytest.mark.extra
def test_doctor_tries_the_group_that_saving_needs():
    for finding in run_ranks(2, collective_without_gloo):
        assert finding.state == "FAILED" and "GLOO_SOCKET_IFNAME" in finding.detail


def test_blend_does_arithmetic_in_proportion_to_its_sources(monkeypatch):
    sums = []

    def counting_add(left, right, add=Fraction.__add__):
        sums.append(1)
        return add(left, right)

    monkeypatch.setattr(Fraction, "__add__", counting_add)
    blend = Mixture([Component("a", Fraction(1 + n, 7), Numbers(1 + n)) for n in range(300)], 1)
    blend.describe(1000)
    blend.describe_distinct(1000)
    blend.describe_distinct(None)
    assert 300 < len(sums) < 10 * 300


@pytest.mark.parametrize("seed", range(3))
def test_interleaving_follows_its_definition_at_any_index(seed):
    rng = np.random.default_rng(seed)
    weights = [Fraction(int(n), 4) for n in rng.integers(1, 9, size=12)]

    def by_definition(index):
        for source, weight in enumerate(weights):
            share = weight / sum(weights[source:])
            now, then = (int(turns * share + Fraction(1, 2)) for turns in (index, index + 1))
            if then > now:
                return source, now
            index -= now

    indices = [*range(150), *range(10**17, 10**17 + 50)]
    assert list(map(Interleaving(weights).locate, indices)) == list(map(by_definition, indices))


@pytest.mark.parametrize(
    ("family", "sentence_order"), [("bert", "true"), ("bert", "false"), ("gpt", "")]
)
def test_second_job_scans_no_documents_and_finds_the_same_samples(
    tmp_path, monkeypatch, family, sentence_order
):
    rng = np.random.default_rng(0)
    with BinIdxWriter(tmp_path / "many", np.uint16) as writer:
        counts = rng.integers(1, 4, size=60_000)
        lengths = rng.integers(2, 15, size=counts.sum())
        writer.add_lengths(lengths, counts)
        writer.add_values(rng.integers(5, 200, size=lengths.sum()))
        writer.commit()
    settings = [f"data={{blend: {tmp_path}/many, split_order: random}}"]
    if family == "bert":
        settings.append(f"model.sentence_order={sentence_order}")
    config = megalm.load_config(write_config(tmp_path, family), settings)

    def first_samples():
        data = prepare(config, Layout.from_config(config, 1)).datasets
        mixtures = data.train, data.validation, data.test
        return [(p.describe(9), [p.sample(0, n).ids.tolist() for n in range(9)]) for p in mixtures]

    with monkeypatch.context() as uncached:
        uncached.setattr(source_split, "_MANY_HELD_OUT_DOCUMENTS", 10**9)
        uncached.setattr(samples, "_MIN_SAMPLES_TO_CACHE", 10**9)
        expected = first_samples()
    monkeypatch.setattr(samples, "_MIN_SAMPLES_TO_CACHE", 1000)
    assert first_samples() == expected

    def only_small(real, size):
        """Wrap `real` so that it fails if `size` of its arguments is large."""

        def counting(*arguments):
            assert size(*arguments) < 10_000
            return real(*arguments)

        return counting

    monkeypatch.setattr(Spans, "__init__", only_small(Spans.__init__, lambda _, edges: edges.size))
    monkeypatch.setattr(Spans, "members", only_small(Spans.members, len))
    monkeypatch.setattr(
        GuardedFile, "read", only_small(GuardedFile.read, lambda _, __, count, ___: count)
    )
    assert first_samples() == expected
