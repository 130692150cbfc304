"""Finding the tasks that `eval.tasks` names, and refusing those that cannot be scored."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from megalm.config.evaluation import EvalConfig
from megalm.config.paths import expand_path
from megalm.errors import UserError, summarize_error

_OUTPUT_TYPES = ("loglikelihood", "multiple_choice", "loglikelihood_rolling")
_DEFAULT_OUTPUT_TYPE = "generate_until"  # lm-eval's, for a task that states none


def check_tasks(settings: EvalConfig) -> None:
    """Raise `UserError` if a task is unknown or needs generation. No dataset is opened."""
    if settings.tasks:
        find_tasks(settings, for_loading=False)


def find_tasks(settings: EvalConfig, *, for_loading: bool) -> Any:
    """Return a `TaskManager` of lm-eval that knows the tasks. Raise as `check_tasks` does.

    Indexing all of lm-eval's own tasks takes ten seconds. So that is done only `for_loading` a
    group, whose members may be anywhere.
    """
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("eval.tasks needs lm-eval, which is missing: pip install 'megalm[tasks]'")
    import lm_eval.tasks
    from lm_eval.tasks import TaskManager

    local_folders = _local_folders(settings)
    manager = TaskManager(include_path=local_folders, include_defaults=False)
    other_names = [name for name in settings.tasks if name not in manager.task_index]
    if other_names:
        folders = _folders_that_mention(other_names, Path(lm_eval.tasks.__file__).parent)
        manager = TaskManager(include_path=[*folders, *local_folders], include_defaults=False)

    index = manager.task_index
    for name in settings.tasks:
        if name not in index:
            raise _unknown_task_error(name, local_folders)
        for entry in _member_tasks(name, index):
            check_output_type(entry.name, entry.cfg.get("output_type", _DEFAULT_OUTPUT_TYPE))
    if for_loading and any(index[name].kind.name == "GROUP" for name in settings.tasks):
        return TaskManager(include_path=local_folders)
    return manager


def check_output_type(task: str, output_type: str) -> None:
    """Raise `UserError` unless a task of this type can be scored by log-probabilities alone."""
    if output_type not in _OUTPUT_TYPES:
        raise UserError(
            f"eval.tasks: {task} has the output_type {output_type}, and megalm scores only "
            f"{', '.join(_OUTPUT_TYPES)}. For a task that generates text, run lm_eval on an export."
        )


def _local_folders(settings: EvalConfig) -> list[Path]:
    """Return the folder in `eval.task_path` as a list, which is empty if the key is unset."""
    if settings.task_path is None:
        return []
    folder = expand_path(settings.task_path, "eval.task_path")
    if not folder.is_dir():
        raise UserError(
            f"eval.task_path: {folder} is no folder. Name that of the tasks' YAML files."
        )
    return [folder]


def _folders_that_mention(names: Sequence[str], root: Path) -> list[Path]:
    """Return the folders in `root` that have one of the names as a YAML value or list item."""
    alternatives = "|".join(map(re.escape, names))
    pattern = re.compile(rf"""[\s"'\[,]({alternatives})(?![\w./-])""".encode())
    folders = set()
    for folder in filter(Path.is_dir, root.iterdir()):
        # A template that others include has a name such as `_default_template_yaml`.
        files = (file for file in folder.rglob("*yaml*") if file.is_file())
        if any(pattern.search(file.read_bytes()) for file in files):
            folders.add(folder)
    return sorted(folders)


def _member_tasks(name: str, index: dict[str, Any]) -> Iterator[Any]:
    """Yield the entries in `index` of the YAML tasks that a task, tag or group stands for."""
    waiting = [name]
    seen = set()
    while waiting:
        entry = index.get(waiting.pop())
        if entry is None or entry.name in seen:
            continue
        seen.add(entry.name)
        if entry.kind.name == "TASK":
            yield entry
        elif entry.kind.name == "TAG":
            waiting += sorted(entry.tags)
        elif entry.kind.name == "GROUP":
            waiting += [member for member in entry.cfg.get("task", ()) if isinstance(member, str)]


def _unknown_task_error(name: str, local_folders: Sequence[Path]) -> UserError:
    """Return the error for a task that is not found. lm-eval skips a broken file in silence."""
    for folder in local_folders:
        for file in sorted(folder.rglob("*.yaml")):
            try:
                yaml.compose(file.read_bytes())
            except (OSError, yaml.YAMLError) as error:
                return UserError(
                    f"eval.tasks: {name} is not found, and {file} cannot be read: "
                    f"{summarize_error(error)}"
                )
    return UserError(
        f"eval.tasks: lm-eval has no task {name}; `lm_eval ls tasks` lists its own. One of yours "
        f"needs a .yaml file with `task: {name}` in the folder that eval.task_path names."
    )
