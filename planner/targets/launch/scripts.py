"""The shell scripts around an export: the launcher, its environment, the user's settings and the Slurm job."""

from __future__ import annotations

import csv
import io
import re
import shlex
from collections.abc import Mapping, Sequence

from planner.cluster.hostlist import compress
from planner.cluster.hosts import Seat, rank_map
from planner.cluster.spec import Cluster
from planner.cluster.topology import host_order
from planner.targets.launch.nccl_env import is_for_communication
from planner.targets.launch.parts import Assigned, Beside, Export, UserSetting, Word, render
from planner.targets.target import Case

MARK = "Written by planner export"
SLURM_SETTINGS = (
    UserSetting("ACCOUNT", "For slurm.sh: the account to charge, if your cluster has accounts", required=False),
    UserSetting("PARTITION", "For slurm.sh: the partition, if not the default one", required=False),
    UserSetting("TIME_LIMIT", "For slurm.sh: the time limit, as 24:00:00", required=False),
    UserSetting("SRUN_ARGUMENTS", "For slurm.sh: more for srun, such as --container-image=IMAGE", required=False),
)


def _word(word: Word) -> str:
    if isinstance(word, UserSetting):
        return f'"${word.name}"'
    if isinstance(word, Beside):
        return f'"$here"/{shlex.quote(word.name)}' if word.name else '"$here"'
    if isinstance(word, Assigned):
        return f"{shlex.quote(word.name + '=')}{_word(word.value)}"
    quoted = shlex.quote(word)
    return f"'{word}'" if quoted == word and "," in word else quoted  # in an array, a bare comma looks like a slip


def _assignments(environment: Mapping[str, str | Beside | None]) -> list[str]:
    return [
        f"unset {name}" if value is None else f"export {name}={_word(value)}" for name, value in environment.items()
    ]


def _plain(name: str) -> str:
    """A name from the user, safe in a comment and as a Slurm job name."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-")[:60] or "model"


def settings_of(export: Export) -> list[UserSetting]:
    words = [*export.program, *(word for line in export.arguments for word in line), *export.settings]
    values = (word.value if isinstance(word, Assigned) else word for word in words)
    return list(dict.fromkeys(value for value in values if isinstance(value, UserSetting)))


def settings_script(settings: Sequence[UserSetting]) -> str:
    values = [(each, shlex.quote(each.planned or each.default)) for each in (*settings, *SLURM_SETTINGS)]
    return render("launch/settings.sh.j2", settings=values)


def environment_script(environment: Mapping[str, str | Beside | None], tuner: str | None) -> str:
    """`tuner` is the source file of a tuner plugin, which the script builds and loads."""
    return render("launch/nccl.sh.j2", mark=MARK, lines=_assignments(environment), tuner=tuner)


def launch_script(case: Case, export: Export, title: str, *, checked_version: str | None = None) -> str:
    """With `checked_version` it checks what is installed, and hands over to another release's script if need be."""
    environment = {name: value for name, value in export.environment.items() if not is_for_communication(name)}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # the headroom allows little fragmentation
    if case.job.precision == "fp32":
        environment["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    return render(
        "launch/launch.sh.j2",
        mark=MARK,
        title=title,
        model=_plain(case.model.name),
        layout=case.layout,
        job=case.job,
        cluster=case.cluster,
        named=bool(host_order(case.cluster)),
        required=[setting.name for setting in settings_of(export) if setting.required],
        defaulted=[setting for setting in settings_of(export) if setting.default],
        checked_version=checked_version,
        requirements=" ".join(map(str, export.requirements)),
        differences=export.differences,
        warnings=[shlex.quote(f"Warning: the model differs from its config. {each}") for each in export.differences],
        environment=_assignments(environment),
        program=" ".join(map(_word, export.program)),
        arguments=[" ".join(map(_word, line)) for line in export.arguments],
    )


def host_files(cluster: Cluster) -> dict[str, str]:
    """The hosts in node order, and where each rank runs; nothing if the nodes have no names."""
    if not (seats := rank_map(cluster)):
        return {}
    table = io.StringIO()
    rows = [(seat.rank, _as_text(seat.host), seat.local_rank, _as_text(seat.switch)) for seat in seats]
    csv.writer(table, lineterminator="\n").writerows([Seat._fields, *rows])
    return {"hosts.txt": "".join(f"{host}\n" for host in host_order(cluster)), "rank_map.csv": table.getvalue()}


def _as_text(cell: str) -> str:
    """A spreadsheet would read some names as formulas."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def slurm_script(case: Case, export: Export) -> str:
    cluster = case.cluster
    return render(
        "launch/slurm.sh.j2",
        mark=MARK,
        model=_plain(case.model.name),
        cluster=cluster,
        hosts=compress(host_order(cluster)),
        leaves=-(-cluster.nodes // cluster.nodes_per_leaf) if cluster.nodes_per_leaf else 0,
        segment=case.layout.segment,
        sharp=case.layout.in_network != "none",
        required=[setting.name for setting in settings_of(export) if setting.required],
    )
