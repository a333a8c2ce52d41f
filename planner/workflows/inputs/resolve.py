"""From what the user typed to a model, a cluster and a job, with every default filled in and recorded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from planner.cluster.hosts import with_hosts
from planner.cluster.load import changed, load_cluster
from planner.cluster.spec import Cluster
from planner.cost.confidence import memory_margin
from planner.errors import PlannerError, suggest
from planner.files import read_document, validate
from planner.model.config import defaulted_keys, model_from_config
from planner.model.graph import Model
from planner.model.record import model_of, record_of
from planner.plan.document import Plan
from planner.plan.job import MAX_SEQ_LEN, Job
from planner.plan.keys import LAYOUT_KEYS, count_of, layout_key, pinned
from planner.plan.lossy import allowed_names
from planner.plan.store import is_plan, load_plan
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.registry import TARGETS, UNNAMED_RELEASES, check_release, targets_for
from planner.targets.target import Target
from planner.workflows.inputs.defaults import check_job, usual_batch
from planner.workflows.inputs.media import check_media, usual_media
from planner.workflows.inputs.profile import resolve_model
from planner.workflows.inputs.tuning import check_tuning
from planner.workflows.planning.consent import require_consent

Settings = Mapping[str, Any]  # dotted keys as after --set; `fix` holds a mapping of layout keys

COUNTS = {
    "seq_len": 1024,
    "global_batch": 1024,
    "batch_tokens": 1024,
    "mean_document_len": 1024,
    "mean_seq_len": 1024,
    "tokens": 1000,
}
_HABITS = ("sync_each_batch", "bucket_views")  # of an imported job's own code, which an export does not share
_SHORT_FORMS = {"devices": "cluster", "batch_tokens": "job"}


@dataclass(frozen=True)
class Inputs:
    model: Model
    cluster: Cluster
    job: Job
    assumed: tuple[str, ...] = ()  # keys of the job
    plan: Plan | None = None  # that they were read from
    overrides: dict[str, str] = field(default_factory=dict)  # keys set over the model's and the cluster's files
    trainer: str | None = None  # the one that a user's own file runs on, of the several under `job.target`

    @property
    def targets(self) -> list[Target]:
        return [TARGETS[self.trainer]] if self.trainer else targets_for(self.job)

    @property
    def last_resorts(self) -> list[Target]:
        """The other trainers, for adapters that none of `targets` can train, unless a task or a target was named."""
        is_open = self.job.target == "any" and not self.job.task and not self.trainer
        return [target for target in TARGETS.values() if is_open and target not in self.targets]

    @property
    def global_batch(self) -> int:
        assert self.job.global_batch
        return self.job.global_batch


def inputs_of(plan: Plan) -> Inputs:
    assumed = tuple(key.removeprefix("job.") for key in plan.assumed if key.startswith("job."))
    release = plan.job.trainer_version or UNNAMED_RELEASES.get(plan.trainer)
    job = plan.job.model_copy(update={"fix": pinned(plan.job.fix), "trainer_version": release})
    check_release(job, plan.trainer)
    return _completed(Inputs(model_of(plan.model), plan.cluster, job, assumed, plan, plan.overrides))


def gather_inputs(model: str | Path | Model | Plan, cluster: str | Path | Cluster | None, settings: Settings) -> Inputs:
    model = saved_plan(model) or model if isinstance(model, str | Path) else model
    if isinstance(model, Plan):
        return with_settings(inputs_of(model), {"cluster": cluster, **settings})
    if cluster is None:
        raise PlannerError("missing_cluster", "No cluster was given.", "Add --cluster dgx-h100, or see `planner list`.")
    graph = model if isinstance(model, Model) else resolve_model(str(model), _seq_len_in(settings))
    return with_settings(Inputs(graph, load_cluster(cluster), Job()), settings)


def _seq_len_in(settings: Settings) -> int | None:
    """The length to trace at, as a traced graph may hold at no other. The job refuses one that is out of range."""
    lengths = [value for key, value in settings.items() if value is not None and key in ("seq_len", "job.seq_len")]
    length = count_of(lengths[-1], "seq_len", 1024) if lengths else 0
    return length if 0 < length <= MAX_SEQ_LEN else None


def model_or_plan(name: str) -> Model | Plan:
    """What MODEL names, for a caller that gathers inputs many times."""
    return saved_plan(name) or resolve_model(name)


def saved_plan(name: str | Path) -> Plan | None:
    """The plan in this file, whatever its suffix; None if the name is anything else."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises for an unknown user
    is_json = path.suffix.lower() == ".json" and not os.path.isdir(path)  # noqa: PTH112 - and for too long a name
    try:
        saved = (is_json or os.path.isfile(path)) and is_plan(read_document(path))  # noqa: PTH113
    except PlannerError:
        if is_json:
            raise
        return None  # the models' reader says what is wrong with it
    return load_plan(path) if saved else None


def with_settings(inputs: Inputs, settings: Settings) -> Inputs:
    """The inputs with some keys changed. A key whose value is None is left alone."""
    given = {key: value for key, value in settings.items() if value is not None}
    overrides = {k: v for k, v in inputs.overrides.items() if not ("cluster" in given and k.startswith("cluster"))}
    cluster = load_cluster(given.pop("cluster")) if "cluster" in given else inputs.cluster
    parts: dict[str, dict[str, Any]] = {"model": {}, "cluster": {}, "job": {}}
    for key, value in given.items():
        part, name = split_key(key)
        parts[part][name] = value
        if (part == "model" and inputs.model.source) or (part == "cluster" and cluster.source):
            overrides[f"{part}.{name}"] = str(value)
    model = _changed_model(inputs.model, parts["model"])
    devices, hosts = (parts["cluster"].pop(key, None) for key in ("devices", "hosts"))
    cluster = changed(cluster, **parts["cluster"])
    if hosts is not None:
        asked, cluster = cluster.nodes, with_hosts(cluster, str(hosts))
        if "nodes" in parts["cluster"] and asked != cluster.nodes:
            raise PlannerError("bad_usage", f"--hosts names {cluster.nodes} hosts, not {asked}.", "Leave --nodes out.")
    if devices is not None:
        cluster = with_devices(cluster, count_of(devices, "devices", 1024))
    habits = dict.fromkeys(_HABITS, True) if "target" in parts["job"] else {}
    job = _changed_job(inputs.job, habits | parts["job"], model)
    if "trainer_version" in parts["job"]:
        check_release(job, job.target)
    elif "target" in parts["job"]:
        job = _without_foreign_release(job)
    set_keys = {"global_batch" if key == "batch_tokens" else key for key in parts["job"]}
    assumed = tuple(key for key in inputs.assumed if key not in set_keys)
    if "precision" in assumed:  # it follows the device
        job = job.model_copy(update={"precision": None})
    trainer = None if "target" in parts["job"] else inputs.trainer
    return _completed(Inputs(model, cluster, job, assumed, inputs.plan, overrides, trainer))


def split_key(typed: str) -> tuple[str, str]:
    """`job.seq_len` as its part and its name. The part may be left out."""
    key = typed.strip().lower().replace("-", "_")
    part, _, name = key.partition(".")
    if part in ("model", "cluster", "job") and name:
        return part, name
    homes = dict.fromkeys(Cluster.model_fields, "cluster") | dict.fromkeys(Job.model_fields, "job") | _SHORT_FORMS
    if part in homes:
        return homes[part], key
    if part == "layout" or key in LAYOUT_KEYS:
        remedy = f"Pin it with --fix {name or key}=VALUE."
        raise PlannerError("unknown_key", f"--set: '{typed}' is a decision and not an input.", remedy)
    known = [f"{home}.{each}" if name else each for each, home in homes.items()]
    raise PlannerError("unknown_key", f"There is no key '{typed}'.", suggest(key, known, "See `planner list keys`."))


def with_devices(cluster: Cluster, devices: int) -> Cluster:
    per_node = cluster.devices_per_node
    if devices < per_node:
        return changed(cluster, nodes=1, devices_per_node=devices)
    if devices % per_node:
        nearest = f"{devices // per_node * per_node} or {-(-devices // per_node) * per_node}"
        raise PlannerError("bad_value", f"{devices} devices do not fill nodes of {per_node}.", f"Use {nearest}.")
    return changed(cluster, nodes=devices // per_node)


def _changed_model(model: Model, keys: dict[str, Any]) -> Model:
    """`model.KEY` changes a key of its Hugging Face config."""
    if "name" in keys:
        model = replace(model, name=str(keys.pop("name")))
    if not keys:
        return model
    from planner.yaml_text import parse_yaml

    config = model.config or {}
    known = {*config, *(defaulted_keys(config) if config else ())}
    if unknown := [key for key in keys if key not in known]:
        remedy = suggest(unknown[0], [*known, "name"])
        raise PlannerError("unknown_key", f"The config of {model.name} has no key '{unknown[0]}'.", remedy)
    scalars = {
        key: parse_yaml(v, (1, 1)) if str(v).replace(".", "").isalnum() and isinstance(v, str) else v
        for key, v in keys.items()
    }
    return replace(model_from_config(config | scalars, model.name, "--set model"), source=model.source)


def _changed_job(job: Job, keys: dict[str, Any], model: Model) -> Job:
    keys = {key: count_of(value, key, COUNTS[key]) if key in COUNTS else value for key, value in keys.items()}
    if "teacher" in keys:
        keys["teacher_model"] = keys.get("teacher_model") or record_of(resolve_model(str(keys["teacher"]).strip()))
    if batch_tokens := keys.pop("batch_tokens", None):
        if "global_batch" in keys:
            raise PlannerError("bad_usage", "Both --global-batch and --batch-tokens are given.", "Keep one of them.")
        keys["global_batch"] = _sequences_in(batch_tokens, keys.get("seq_len") or job.seq_len or model.default_seq_len)
    fix = {key.removeprefix("fix."): keys.pop(key) for key in list(keys) if key.startswith("fix.")}
    if not isinstance(listed := keys.pop("fix", {}), Mapping):
        raise PlannerError("bad_value", f"job.fix is '{listed}'.", "Pin each key with --fix KEY=VALUE.")
    freed = {layout_key(key) for key, value in {**fix, **listed}.items() if str(value).strip().lower() == "any"}
    fix = {key: value for key, value in {**job.fix, **fix, **listed}.items() if layout_key(key) not in freed}
    return validate(Job, job.model_dump() | keys | {"fix": pinned(fix)}, "job")


def _without_foreign_release(job: Job) -> Job:
    """A job that moves to another trainer leaves the release of the earlier one behind."""
    if job.target in TARGETS and not TARGETS[job.target].has_release(job.trainer_version or ""):
        return job.model_copy(update={"trainer_version": None})
    return job


def _sequences_in(batch_tokens: int, seq_len: int | None) -> int:
    if not seq_len:
        raise PlannerError("bad_usage", "This model has no sequences, and so no tokens.", "Use --global-batch.")
    if batch_tokens % seq_len:
        below = max(1, batch_tokens // seq_len)
        message = f"{batch_tokens:,} tokens are not a whole number of sequences of {seq_len}."
        raise PlannerError("bad_value", message, f"Use --global-batch {below} or {below + 1}.")
    return batch_tokens // seq_len


def _completed(inputs: Inputs) -> Inputs:
    model, cluster, job = inputs.model, inputs.cluster, inputs.job
    if job.target in FRONTENDS and not job.task and not job.objective.fine_tunes:
        job = job.model_copy(update={"task": "sft"})
    seq_len = job.seq_len or model.default_seq_len
    defaults: dict[str, Any] = {
        "seq_len": seq_len,
        "global_batch": usual_batch(model, cluster, job, seq_len),
        "precision": "bf16" if all(device.bf16 for device in cluster.device_kinds) else "fp16",
        **usual_media(model, job, seq_len),
    }
    defaults = {key: value for key, value in defaults.items() if getattr(job, key) is None and value is not None}
    job = job.model_copy(update=defaults)
    job = job.model_copy(update={"allow": allowed_names(job.allow)})
    job = job.model_copy(update={"memory_margin": memory_margin(job, cluster.calibration)})
    require_consent(job)
    check_job(model, cluster, job)
    check_media(model, job)
    check_tuning(model, job)
    return replace(inputs, job=job, assumed=tuple(dict.fromkeys((*inputs.assumed, *defaults))))
