"""The model settings that a Megatron checkpoint records, and checking a config against them.

The shapes of the tensors do not show settings such as the number of heads or RoPE's base. With a
wrong one, the weights would load and then compute something else.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from megalm.config import RunConfig, StackConfig
from megalm.config.rope import RopeScaling
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.dialects.megatron.checkpoint_args import is_known_to_change_outputs, unsupported_args
from megalm.errors import UserError
from megalm.pretrained.megatron.pickles import StandIn

log = logging.getLogger(__name__)

# Megatron-LM's `args` as a dictionary. Which keys it has depends on the release.
MegatronArgs = dict[str, Any]

_ZERO_CENTERED_ARGS = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
_IS_LOWER_CASED = {"BertWordPieceLowerCase": True, "BertWordPieceCase": False}
_ROPE_KEYS = ("rope_base", "rope_scaling")


@dataclass(frozen=True)
class RecordedSettings:
    """The settings that a checkpoint is known to have been trained with."""

    settings: dict[str, Any] = field(default_factory=dict)  # some keys of `comparable_settings`
    zero_centered: bool | None = None  # whether a norm scales by 1 + its weight; None if unknown
    interleaved: bool = False  # whether RoPE pairs neighbouring channels
    lower_case: bool | None = None  # whether its WordPiece drops case and accents; None if unknown

    @classmethod
    def from_arguments(cls, arguments: Any, folder: Path, config: RunConfig) -> Self:
        """Return the settings in `arguments`: Megatron-LM's `args`, as a namespace or a dictionary.

        `arguments` is None if the checkpoint in `folder` saved none. Where the arguments are
        silent, the config's `train.init_zero_centered` and `init_rope_interleaved` apply. Raise
        `UserError` if they turn on an option that megalm may not reproduce.
        """
        args = getattr(arguments, "__dict__", arguments)
        has_rope = config.model.positions == "rope"
        zero_centered = config.train.init_zero_centered
        interleaved = config.train.init_rope_interleaved
        if not isinstance(args, dict):
            return cls(zero_centered=zero_centered, interleaved=has_rope and interleaved)

        _check_supported(args, folder, config)
        recorded_flags = [args[name] for name in _ZERO_CENTERED_ARGS if name in args]
        if recorded_flags:
            zero_centered = any(recorded_flags)
        return cls(
            settings=_settings_from_args(args),
            zero_centered=zero_centered,
            interleaved=has_rope and bool(args.get("rotary_interleaved", interleaved)),
            lower_case=_IS_LOWER_CASED.get(str(args.get("tokenizer_type"))),
        )

    def check_tokenizer(self, tokenizer: Tokenizer, folder: Path) -> None:
        """Raise `UserError` if a WordPiece treats case or accents otherwise than in training."""
        if self.lower_case is None or not isinstance(tokenizer, FastTokenizer):
            return
        # `bert_normalization` is (whether it lower-cases, whether it strips accents), or None.
        if tokenizer.bert_normalization in (None, (self.lower_case, self.lower_case)):
            return
        action = "lower-cases and strips" if self.lower_case else "keeps letter case and"
        kind = "uncased" if self.lower_case else "cased"
        raise UserError(
            f"{folder} records a tokenizer_type that {action} accents, and "
            f"{tokenizer.name} does not. Set tokenizer.name to wordpiece-{kind}:VOCABULARY_FILE."
        )

    def check_model(self, model: StackConfig, folder: Path, *, is_new_run: bool) -> None:
        """Raise `UserError` if `model` differs from the recorded settings.

        A new run may give RoPE another base or scaling, which only logs a warning. A difference is
        still an error if the run has that key at its default, as when the key was forgotten.
        """
        configured = comparable_settings(model)
        differences = []
        for key, recorded in self.settings.items():
            if key not in configured or recorded == configured[key]:
                continue
            text = f"model.{key} is {_show(recorded)} there and {_show(configured[key])} here"
            if is_new_run and key in _ROPE_KEYS and not _has_default(model, key):
                log.warning("RoPE differs from that of %s: %s.", folder, text)
            else:
                differences.append(text)
        if differences:
            raise UserError(
                f"{folder} records another model: {'; '.join(differences)}. Give the settings that "
                "it was trained with."
            )


def comparable_settings(model: StackConfig) -> dict[str, Any]:
    """Return the settings in which two models with the same tensor shapes can differ."""
    settings: dict[str, Any] = {
        "heads": model.heads,
        "norm": model.norm,
        "norm_eps": model.norm_eps,
        "positions": model.positions,
        "tie_embeddings": model.tie_embeddings,
        "window": model.window,
        "kv_heads": model.key_value_heads,
        "activation": model.activation,
    }
    layers = range(model.layers)
    if model.window:
        settings["window_pattern"] = _none_if_all([bool(model.layer_window(i)) for i in layers])
    if model.positions == "rope":
        settings["rope_base"] = model.rope_base
        settings["rope_scaling"] = model.rope_scaling.settings() if model.rope_scaling else None
        settings["rope_pattern"] = _none_if_all([bool(model.layer_rope(i)) for i in layers])
    return settings


def _settings_from_args(args: MegatronArgs) -> dict[str, Any]:
    """Return those of the `comparable_settings` that the arguments tell."""
    positions = _position_kind(args)
    settings = {
        "heads": args.get("num_attention_heads"),
        "kv_heads": _key_value_heads(args),
        "norm": str(args["normalization"]).lower() if args.get("normalization") else None,
        "norm_eps": args.get("norm_epsilon") or args.get("layernorm_epsilon"),
        "positions": "learned" if positions == "learned_absolute" else positions,
        "activation": _activation(args),
        "rope_base": args.get("rotary_base") if positions == "rope" else None,
    }
    settings = {key: value for key, value in settings.items() if value is not None}

    # For the keys below, None is a value: the option is off, or is the same in all layers.
    layers = args.get("num_layers", 0)
    if "untie_embeddings_and_output_weights" in args:
        settings["tie_embeddings"] = not args["untie_embeddings_and_output_weights"]
    if args.get("window_size"):
        tokens_before = args["window_size"][0]
        settings["window"] = tokens_before + 1
        frequency = args.get("window_attn_skip_freq")
        settings["window_pattern"] = _layer_pattern(frequency, layers, list_marks_skipped=False)
    elif "window_size" in args:
        settings["window"] = args["window_size"]
    if positions == "rope":
        settings["rope_scaling"] = _rope_scaling(args)
        frequency = args.get("no_rope_freq")
        settings["rope_pattern"] = _layer_pattern(frequency, layers, list_marks_skipped=True)
    return settings


def _position_kind(args: MegatronArgs) -> Any:
    """Return Megatron's `position_embedding_type`, for which older releases have a RoPE switch."""
    if args.get("use_rotary_position_embeddings"):
        return "rope"
    return args.get("position_embedding_type")


def _key_value_heads(args: MegatronArgs) -> int | None:
    """Return the number of key-value heads, or None if the arguments give no such number.

    A release with grouped-query attention gives the number only when that option is on.
    """
    if "num_query_groups" not in args:  # the release has no grouped-query attention
        return args.get("num_attention_heads")
    if args.get("group_query_attention") and args["num_query_groups"]:
        return args["num_query_groups"]
    return None


def _activation(args: MegatronArgs) -> str | None:
    """Return the activation, or None if the arguments do not tell which form of GELU it is.

    Megatron's fused kernels compute the tanh approximation of GELU.
    """
    if args.get("swiglu"):
        return "swiglu"
    if args.get("use_transformer_engine_op_fuser"):
        return "gelu_tanh"
    # Only some releases obey `openai_gelu`, so it leaves the form in doubt.
    if "bias_gelu_fusion" not in args or args.get("openai_gelu"):
        return None
    is_fused = args["bias_gelu_fusion"] and args.get("add_bias_linear", True)
    return "gelu_tanh" if is_fused else "gelu"


def _rope_scaling(args: MegatronArgs) -> dict[str, Any] | None:
    """Return the settings of `model.rope_scaling` that the arguments mean, or None for none."""
    if args.get("use_rope_scaling"):
        factor = args.get("rope_scaling_factor", 8)
        scaling = RopeScaling(
            rope_type="llama3", factor=factor, original_max_position_embeddings=8192
        )
        return scaling.settings()
    factor = args.get("rotary_seq_len_interpolation_factor")
    if factor:
        return RopeScaling(rope_type="linear", factor=factor).settings()
    return None


def _layer_pattern(frequency: Any, layers: int, *, list_marks_skipped: bool) -> list[bool] | None:
    """Return whether each layer has an option, or None if all have it.

    A number n as `frequency` means that every nth layer lacks the option. A list has a 1 for each
    layer that lacks it if `list_marks_skipped`, and otherwise for each layer that has it.
    """
    if isinstance(frequency, list):
        if list_marks_skipped:
            return _none_if_all([not entry for entry in frequency])
        return _none_if_all([bool(entry) for entry in frequency])
    if frequency:
        return _none_if_all([number % frequency != 0 for number in range(1, layers + 1)])
    return None


def _none_if_all(pattern: list[bool]) -> list[bool] | None:
    return None if all(pattern) else pattern


def _check_supported(args: MegatronArgs, folder: Path, config: RunConfig) -> None:
    """Raise `UserError` for a recorded option that megalm lacks or does not know.

    An unknown option is accepted if `train.init_harmless_args` lists it.
    """
    unsupported = unsupported_args(args)
    if _position_kind(args) != "rope":
        unsupported.pop("rotary_percent", None)
    window = args.get("window_size")  # the tokens that attention sees before and after a token
    if window:
        tokens_after = 0 if config.model.causal else window[0]
        if window[1] != tokens_after:
            unsupported["window_size"] = window

    lacking = {name: arg for name, arg in unsupported.items() if is_known_to_change_outputs(name)}
    if lacking:
        raise UserError(f"{folder} was trained with {_show_args(lacking)}, which megalm lacks.")
    harmless = config.train.init_harmless_args
    unknown = {name: arg for name, arg in unsupported.items() if name not in harmless}
    if unknown:
        raise UserError(
            f"{folder} was trained with {_show_args(unknown)}, which megalm does not know. If you "
            "know that an argument leaves the model's function alone, list it in the config's "
            f"train.init_harmless_args, as in [{next(iter(unknown))}]."
        )


def _has_default(model: StackConfig, key: str) -> bool:
    """Return whether the model's setting `key` has its default value."""
    return bool(getattr(model, key) == StackConfig.model_fields[key].default)


def _show_args(args: MegatronArgs) -> str:
    """Return the arguments as `name=value`. An object that was not unpickled shows no value."""
    return ", ".join(
        str(name) if isinstance(value, StandIn) else f"{name}={str(value)[:80]}"
        for name, value in args.items()
    )


def _show(value: Any) -> str:
    """Return a setting's value for a message, with None as in YAML."""
    return "null" if value is None else str(value)
