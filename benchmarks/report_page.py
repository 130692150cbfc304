"""The Markdown page of `gpu_report.py`, and its list of kernels, from the records of a folder."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cases import Case
from workloads import MICRO_BATCHES, MOST_MUON_SHARE, TARGETS, WORKLOADS

Record = dict[str, Any]
KERNELS_SHOWN, FAILURES_SHOWN = 6, 25
NOT_MEASURED = (
    "**Nothing in this report is a measurement.** It was made on the null GPU, which computes "
    "nothing: the times are the host's, and tests of values fail. It shows only that the code runs."
)


def page(records: Sequence[Record]) -> str:
    machine = records[0]["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    blocks = ["# megalm GPU report"]
    if machine["is_null"]:
        blocks.append(NOT_MEASURED)
    if machine["is_shrunk"]:
        blocks.append("**The models were shrunk,** so their speeds say nothing about real ones.")
    blocks.append(f"{machine['gpus']} x {machine['gpu']} of {machine['gib']} GiB; {versions}.")
    blocks += _speed_section(_latest_cases(records), machine)
    blocks += _tests_section(records, machine)
    return "\n\n".join(blocks) + "\n"


def profiles(records: Sequence[Record]) -> str:
    lines = []
    for result in _latest_cases(records).values():
        if result.get("kernels"):
            lines.append(f"=== {result['case']}: {_profile_summary(result)}")
            lines += [f"{ms:8.2f} ms {calls:5} x {name}" for name, ms, calls in result["kernels"]]
    return "".join(f"{line}\n" for line in lines)


def _latest_cases(records: Sequence[Record]) -> dict[Case, Record]:
    """A later record replaces an earlier one, unless the time ran out before its turn."""
    results: dict[Case, Record] = {}
    for record in records:
        if "case" in record:
            case = Case.parse(record["case"])
            if case not in results or record["outcome"] != "not reached":
                results[case] = record
    order = list(WORKLOADS)
    cases = sorted(results, key=lambda case: (order.index(case.workload), str(case)))
    return {case: results[case] for case in cases}


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _code(text: str, most: int = 200) -> str:
    return f"`{' '.join(text.replace('`', '').split())[:most]}`"


def _speed_section(results: dict[Case, Record], machine: Record) -> list[str]:
    if not results:
        return []
    timed = {case: result for case, result in results.items() if result["outcome"] == "timed"}
    is_real = not (machine["is_null"] or machine["is_shrunk"])
    titles = "Workload", "Our best", "Tokens/s", "Strongest peer", "Its tokens/s", "Ratio", "Target"
    rows = [_target_row(name, results, timed, is_real) for name in TARGETS]
    blocks = ["## Speed", _table(titles, filter(None, rows))]
    blocks.append(
        "Each case was timed alone, by the median of its steps, without padding. The estimate is "
        "`megalm check`'s at the samples' mean length. No peer has the flash-attn package: "
        "ModernBERT's are compiled `transformers`, padded on SDPA and unpadded on FlexAttention."
    )
    titles = "Case", "Tokens/s", "Estimated", "Estimate's error", "Peak GiB", "Loss", "Ran on"
    blocks.append(_table(titles, (_case_row(case, result) for case, result in timed.items())))
    for case, result in timed.items():
        if "muon_ms" in result and not machine["is_null"]:
            blocks.append(_muon_line(case, result, is_real))
    failures = [
        f"- `{case}` failed{' after it was timed' * (case in timed)}: {_code(result['error'])}"
        for case, result in results.items()
        if "error" in result
    ]
    if failures:
        blocks.append("\n".join(failures))
    for outcome, why in (("not reached", "in the time"), ("skipped", "without Transformer Engine")):
        if cases := [f"`{case}`" for case, r in results.items() if r["outcome"] == outcome]:
            blocks.append(f"{outcome.capitalize()} {why}: {', '.join(cases)}.")
    return blocks + _kernels_section(timed)


def _fastest(cases: Iterable[Case], timed: dict[Case, Record]) -> Case | None:
    return max(cases, key=lambda case: timed[case]["tokens_per_s"], default=None)


def _best_of_ours(name: str, timed: dict[Case, Record]) -> Case | None:
    """Only the choice of kernels may differ from the workload, or the peer would do other work."""
    cases = [case for case in timed if case.name == name]
    alike = [c for c in cases if all(o.startswith("train.kernels=") for o in c.overrides)]
    return _fastest(alike, timed)


def _target_row(
    name: str, results: dict[Case, Record], timed: dict[Case, Record], is_real: bool
) -> list[str] | None:
    if not any(case.name == name for case in results):
        return None
    workload, target = name.partition(":")[0], TARGETS[name]
    peers = [case for case in results if case.workload == workload and not case.is_ours]
    ours = _best_of_ours(name, timed)
    peer = _fastest([case for case in peers if case in timed], timed)
    row = [name.replace(":megalm", "")]
    row += [ours.kernels, f"{timed[ours]['tokens_per_s']:,}"] if ours else ["-", "-"]
    row += [peer.trainer, f"{timed[peer]['tokens_per_s']:,}"] if peer else ["-", "-"]
    if not (ours and peer):
        return [*row, "-", f"{target:g}: not judged"]
    ratio = timed[ours]["tokens_per_s"] / timed[peer]["tokens_per_s"]
    verdict = _verdict(ratio >= target, is_real)
    if absent := [case.trainer for case in peers if case not in timed]:
        verdict += f", without {' and '.join(absent)}"
    return [*row, f"{ratio:.2f}", f"{target:g}: {verdict}"]


def _verdict(is_met: bool, is_real: bool) -> str:
    if not is_real:
        return "not judged"
    return "met" if is_met else "**missed**"


def _case_row(case: Case, result: Record) -> list[str]:
    speed, estimate = result["tokens_per_s"], result.get("estimated_tokens_per_s")
    row = [f"`{case}`", f"{speed:,}"]
    row += [f"{estimate:,}", f"{estimate / speed - 1:+.0%}"] if estimate else ["", ""]
    path = result.get("kernel_set", "")
    if case.is_ours:
        path += ", CUDA graphs" if result["graphs"] else ", no graphs"
    return [*row, str(result["peak_gib"]), result["loss"], path]


def _muon_line(case: Case, result: Record, is_real: bool) -> str:
    muon_ms, step_ms = result["muon_ms"], statistics.median(result["step_ms"])
    batch, share = MICRO_BATCHES * case.work.rows, muon_ms / step_ms
    line = (
        f"In `{case}`, Muon's update takes {muon_ms:g} ms. That is {share:.1%} of a step of "
        f"{batch} samples (target {MOST_MUON_SHARE:.0%}: "
        f"{_verdict(share < MOST_MUON_SHARE, is_real)})."
    )
    if recipe := case.work.recipe_batch:
        share = muon_ms / (muon_ms + (step_ms - muon_ms) * recipe / batch)
        line += f" At the recipe's {recipe:,} samples it works out as {share:.2%}."
    return line


def _profile_summary(result: Record) -> str:
    step_ms = statistics.median(result["step_ms"])
    kernels = f"{result['launches']:,} kernels take {result['kernel_ms']:g}"
    return f"a step takes {step_ms:g} ms, and its {kernels}"


def _kernels_section(timed: dict[Case, Record]) -> list[str]:
    blocks = []
    for name in TARGETS:
        best = _best_of_ours(name, timed)
        if best and timed[best].get("kernels"):
            rows = [
                [f"{ms:.1f}", str(calls), _code(kernel, 90)]
                for kernel, ms, calls in timed[best]["kernels"][:KERNELS_SHOWN]
            ]
            blocks.append(f"`{best}`: {_profile_summary(timed[best])}.")
            blocks.append(_table(("ms", "Calls", "Kernel"), rows))
    if not blocks:
        return ["No kernels were profiled."] if timed else []
    return ["## The costliest kernels", "`profiles.txt` has more, for every case.", *blocks]


def _tests_section(records: Sequence[Record], machine: Record) -> list[str]:
    results: dict[str, Record] = {}
    for record in records:
        for test in record.get("collected", ()):
            results.setdefault(test, {"outcome": "not reached"})
        if "test" in record:
            results[record["test"]] = record
    if not results:
        return []
    counts = Counter(result["outcome"] for result in results.values())
    blocks = [
        "## Tests",
        ", ".join(f"{count} {how}" for how, count in sorted(counts.items())) + ".",
    ]
    layouts = [test for test in results if "multi_gpu" in test]
    if machine["gpus"] == 1:
        blocks.append("Parallel layouts were not compared with one rank: that takes several GPUs.")
    elif layouts:
        rows = [[_code(test.rpartition("::")[2]), results[test]["outcome"]] for test in layouts]
        blocks.append(_table(("Over NCCL, against one rank", "Outcome"), rows))
    failures = [result for result in results.values() if result["outcome"] == "failed"]
    lines = [
        f"- {_code(failure['test'].rpartition('::')[2])}: {_code(failure['error'])}"
        for failure in failures[:FAILURES_SHOWN]
    ]
    if lines:
        blocks += ["\n".join(lines), "`log.txt` has every failure in full."]
    return blocks
