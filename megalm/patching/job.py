"""From text to a patched dataset. Any step may be cut short, and the same job goes on from there.

The workers of one job share nothing but the file system. The first to come indexes the bytes, and
the last to finish joins the parts and cuts the patches.
"""

import hashlib
import json
import logging
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from megalm.config import PatchingConfig
from megalm.config.run import Precision
from megalm.data.cache import Cache
from megalm.data.corpus import Corpus
from megalm.data.indexing import IndexOptions
from megalm.data.patches import store
from megalm.data.patches.patcher import MODEL_FOLDER, Patcher, folder_beside
from megalm.data.patches.threshold import find_threshold
from megalm.data.sources import check_ids, copy_entropies, index_raw
from megalm.data.tokenizer import ByteTokenizer
from megalm.errors import UserError
from megalm.inference.entropy import EntropyModel
from megalm.patching.scoring import Scoring, Share

log = logging.getLogger(__name__)

_SAMPLED_BYTES = 1 << 20
_AFRESH = "Choose another --output-prefix, or delete the files that begin with this one."


@dataclass(frozen=True)
class PatchJob:
    name: str  # of the input, for messages
    source: Path | None  # a raw file or an indexed prefix; None for the demo's text
    prefix: Path
    rule: PatchingConfig  # if it has no threshold, `patch_size` finds one
    patch_size: float | None = None
    entropy_model: Path | None = None  # not needed where entropies are stored
    text_key: str = "text"
    share: Share = field(default_factory=Share)
    precision: Precision | None = None
    batch_tokens: int | None = None

    @property
    def work_folder(self) -> Path:
        return Path(f"{self.prefix}.scoring")


def run_job(job: PatchJob) -> None:
    model = None if job.entropy_model is None else EntropyModel(job.entropy_model)
    try:
        job.prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{job.prefix}.lock")
        with TemporaryDirectory() as scratch:
            with lock:
                corpus = _bytes(job, Cache(Path(scratch)))
                scoring = _plan_scoring(job, corpus, model)
            if scoring is not None and model is not None:
                _score(job, model, scoring)
            with lock:
                if scoring is None or _join(job, corpus, scoring):
                    _cut(job, corpus)
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or job.prefix}: {error.strerror}. Finished parts are "
            "kept. If the folder is read-only, give another with --output-prefix."
        ) from None


def _bytes(job: PatchJob, cache: Cache) -> Corpus:
    """The byte dataset at the job's prefix, which is written unless it is there already."""
    source, prefix = job.source, job.prefix
    is_raw = source is None or source.is_file()
    if is_raw or (source and source.resolve() != prefix.resolve()):
        note, origin = Path(f"{prefix}.source.json"), _origin(job, is_raw)
        if not Path(f"{prefix}.idx").exists():
            note.write_text(origin)
            if is_raw:
                index_raw(job.name, source, job.text_key, ByteTokenizer(), IndexOptions(), prefix)
            elif source:
                store.check_documents(Corpus(job.name, source, cache))
                copy_pair(source, prefix)
        elif not note.exists() or note.read_text() != origin:
            raise UserError(f"{prefix}.bin holds another text than {job.name}. {_AFRESH}")
    corpus = Corpus(str(prefix), prefix, cache)
    store.check_documents(corpus)
    return corpus


def _origin(job: PatchJob, is_raw: bool) -> str:
    """Tells an input from another, and stays when it is copied or mounted elsewhere."""
    digest, size = hashlib.sha256(job.text_key.encode()), 0
    if job.source is not None:
        file = job.source if is_raw else Path(f"{job.source}.bin")
        size = file.stat().st_size
        with file.open("rb") as content:
            for at in range(0, size, max(size // 64, _SAMPLED_BYTES)):
                content.seek(at)
                digest.update(content.read(_SAMPLED_BYTES))
    return json.dumps({"format_version": 1, "size": size, "sample": digest.hexdigest()[:16]})


def copy_pair(source: Path, prefix: Path) -> None:
    for suffix in (".bin", ".idx"):
        partial = shutil.copyfile(f"{source}{suffix}", Path(f"{prefix}{suffix}.partial"))
        partial.replace(f"{prefix}{suffix}")


def _plan_scoring(job: PatchJob, corpus: Corpus, model: EntropyModel | None) -> Scoring | None:
    """None if the entropies are there already."""
    stored = store.stored_patcher(corpus)
    if stored is None and model is None and job.source is not None:
        copy_entropies(job.source, corpus)
        stored = store.stored_patcher(corpus)
    if stored is not None:
        if model and stored.model_fingerprint != model.fingerprint:
            raise UserError(f"{job.prefix} has the entropies of another model. {_AFRESH}")
        return None
    if model is None:
        raise UserError(f"{job.name} has no stored entropies. Name a model with --entropy-model.")
    check_ids(corpus, len(ByteTokenizer()), "--input")
    wanted = Patcher(
        PatchingConfig(),
        model_name=str(job.entropy_model),
        model_fingerprint=model.fingerprint,
        text_fingerprint=store.text_fingerprint(corpus),
    )
    begun = Patcher.read(job.work_folder)
    if begun is None:
        model.save(job.work_folder / MODEL_FOLDER)
        wanted.write_record(job.work_folder)
    elif (begun.identity, begun.text_fingerprint) != (wanted.identity, wanted.text_fingerprint):
        raise UserError(
            f"{job.work_folder} holds parts that another entropy model or text began. Go on with "
            f"--entropy-model {job.work_folder / MODEL_FOLDER}, or delete that folder."
        )
    return Scoring(corpus, model, job.work_folder, job.share)


def _score(job: PatchJob, model: EntropyModel, scoring: Scoring) -> None:
    has_bf16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    model.lower_precision(job.precision or ("bf16" if has_bf16 else "fp32"))
    scoring.run(batch_tokens(model, job.batch_tokens))


def batch_tokens(model: EntropyModel, wanted: int | None = None) -> int:
    return max(wanted or (1 << 16 if torch.cuda.is_available() else 1 << 14), model.context)


def _join(job: PatchJob, corpus: Corpus, scoring: Scoring) -> bool:
    """Whether the entropies are complete."""
    if store.stored_patcher(corpus) is None:  # else another worker has joined them
        if missing := len(scoring.missing()):
            log.info("%d parts are left to other workers; the last one cuts the patches.", missing)
            return False
        begun, folder = Patcher.read(job.work_folder), folder_beside(corpus.prefix)
        assert begun is not None
        begun.copy_model(folder)
        store.write_entropies(corpus, scoring.results(), begun)
    shutil.rmtree(job.work_folder, ignore_errors=True)
    return True


def _cut(job: PatchJob, corpus: Corpus) -> None:
    stored, rule = store.stored_patcher(corpus), job.rule
    assert stored is not None
    if job.patch_size is not None:
        rule = rule.model_copy(update={"threshold": find_threshold(corpus, rule, job.patch_size)})
    patcher = replace(stored, rule=rule)
    if patcher != stored or not store.has_patches(corpus):
        store.store_patches(corpus, patcher)
    patches = store.open_patches(corpus, rule)[0].tokens
    print(
        f"{job.prefix}: {corpus.documents:,} documents, {corpus.tokens:,} bytes, {patches:,} "
        f"patches of {corpus.tokens / patches:.2f} bytes on average\nPatches: {patcher}"
    )
