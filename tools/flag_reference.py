"""Writes docs/megatron-flags.md from the tables by which Megatron-LM's flags are read."""

from collections import defaultdict
from pathlib import Path

from megalm.config.tracked import REQUIRED
from megalm.dialects.megatron.table import ALIASES, FIXED, MAPPED, REFUSED, WITHOUT_EFFECT

PAGE = Path(__file__).parents[1] / "docs" / "megatron-flags.md"
_HEAD = """\
# Megatron-LM's flags

This is what becomes of each flag of a [Megatron-LM launch script](megatron-lm.md). A flag that is
not here is refused. The defaults are Megatron-LM's, though its newer releases have none for
`--split` and `--eval-interval`. The keys are [megalm's](config.md).
`tools/flag_reference.py` writes this page.

Some of the mapped and ignored flags are still refused with certain values, or beside certain other
flags. Among them are `--dataloader-type`, `--no-fp8-wgrad`, `--first-last-layers-bf16` and
`--no-create-attention-mask-in-dataloader`. `megalm check` gives the reason.

| Flags | What becomes of them |
|---|---|
"""


def page() -> str:
    """Return the page's text: the mapped, fixed, ignored and refused flags, in that order."""
    rows = _mapped_rows()
    fixed = ", ".join(f"`--{name} {value}`" for name, value in FIXED.items())
    rows.append((fixed, "Any other value is refused"))
    for reason, names in WITHOUT_EFFECT.items():
        flags = ", ".join(_spellings(name.removesuffix("=")) for name in names.split())
        rows.append((flags, f"Ignored, as {reason}"))
    for name, reason in REFUSED.items():
        rows.append((_spellings(name), f"Refused: {reason}"))
    return _HEAD + "".join(f"| {flags} | {outcome} |\n" for flags, outcome in rows)


def _mapped_rows() -> list[tuple[str, str]]:
    """Return both cells of a row for each group of flags that affect the same native keys."""
    flags_by_keys = defaultdict(list)
    for name, flag in MAPPED.items():
        text = _spellings(name)
        if flag.default is REQUIRED:
            text += " (required)"
        elif flag.default is not None:
            text += f" (default {flag.default})"
        flags_by_keys[flag.native_keys].append(text)
    rows = []
    for native_keys, flags in flags_by_keys.items():
        keys = ", ".join(f"`{key}`" for key in native_keys.split())
        rows.append((", ".join(flags), f"Mapped to {keys}"))
    return rows


def _spellings(name: str) -> str:
    """Return a flag and its aliases in Markdown, joined by "or"."""
    aliases = [alias for alias, target in ALIASES.items() if target == name]
    return " or ".join(f"`--{spelling}`" for spelling in [name, *aliases])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
