"""Reading the model that a planned run continues: its family, its settings and its tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from megalm.checkpoint.lineage import HELD_OUT, location_digest
from megalm.checkpoint.manifest import Manifest, candidate_folders, newest_intact_manifest
from megalm.config.data import Blend, parse_blend
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.parse import flatten_settings, nest_dotted_keys
from megalm.config.paths import expand_path
from megalm.data.paths import absolute_source
from megalm.errors import UserError
from megalm.pretrained.detect import WeightsFormat, detect_format
from megalm.pretrained.inherit import inherit_settings, read_initial_settings


@dataclass(frozen=True)
class ContinuedModel:
    """The settings of the model in `train.init_from` that a plan needs, read from its files."""

    family: str
    tokenizer_name: str
    vocabulary: int | None  # the rows of its embeddings, which may be more than its tokens
    inherited: dict[str, Any]  # the `model` settings that a run takes from it, by dotted key
    manifest: Manifest | None  # if it is a megalm run

    @classmethod
    def read(cls, pinned: Mapping[str, Any], family: str | None) -> Self:
        """Read the model that the pins name. Raise `UserError` if it cannot be planned for."""
        name = str(pinned["train.init_from"])
        try:
            settings = read_initial_settings(name, stated={})
        except UserError as error:
            raise UserError(f"train.init_from: {error}") from None
        if not settings:
            raise UserError(
                f"train.init_from: the files of {name} do not describe their model. Convert it "
                "with megalm export, and plan for that folder."
            )
        if family not in (None, settings["model.family"]):
            raise UserError(
                f"train.init_from: {name} is a {settings['model.family']} model, and --family is "
                f"{family}."
            )

        # Without `run.dir`, no run that is there already has a say.
        tree = nest_dotted_keys({key: pinned[key] for key in pinned if key != "run.dir"})
        inherit_settings(tree)
        inherited = dict(flatten_settings(tree["model"], "model."))
        _check_no_pin_contradicts(pinned, settings, name)
        path = expand_path(name, "train.init_from")
        is_run = path.exists() and detect_format(path).format is WeightsFormat.CHECKPOINT
        return cls(
            family=settings["model.family"],
            tokenizer_name=settings.get("tokenizer.name", BYTE_TOKENIZER),
            vocabulary=settings.get("model.vocab_size"),
            inherited=inherited,
            manifest=newest_intact_manifest(candidate_folders(path)) if is_run else None,
        )

    def split_settings(self, sources: Sequence[str]) -> dict[str, Any]:
        """Return the keys that split this model's run's data, if it trained on any of `sources`.

        Under another split, the new run would hold out documents that the model has seen.
        """
        if self.manifest is None:
            return {}
        config = self.manifest.whole_config
        started_in = self.manifest.entries["started_in"]
        trained = {location_digest(name, started_in) for name in config.sources}
        if trained.isdisjoint(map(location_digest, sources)):
            return {}
        settings: dict[str, Any] = {
            "data.split": config.data.split,
            "data.split_order": config.data.split_order,
            "run.seed": config.run.seed,
        }
        for split in HELD_OUT:  # a run that names such text trains on that part of its split
            if blend := getattr(config.data, split):
                settings[f"data.{split}"] = _absolute_blend(blend, started_in)
        return settings


def _absolute_blend(blend: Blend, folder: str) -> Blend:
    """Return the blend with the absolute names of its sources, which lie in `folder`."""
    words: list[int | float | str] = []
    for entry in parse_blend(blend):
        if entry.weight is not None:
            words.append(float(entry.weight))
        words.append(absolute_source(entry.name, folder))
    return words


def _check_no_pin_contradicts(
    pinned: Mapping[str, Any], settings: Mapping[str, Any], name: str
) -> None:
    """Raise `UserError` if a pin gives the model another shape than its weights have."""
    for key in ("model.layers", "model.hidden_size", "model.heads", "model.ffn_size"):
        if pinned.get(key) not in (None, settings.get(key)):
            raise UserError(f"{key}: {name} has {settings.get(key)}, not {pinned[key]}.")
