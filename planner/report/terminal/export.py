"""What an export wrote, and what is left for the user to do."""

from __future__ import annotations

from planner.files import to_json
from planner.report import text
from planner.targets.launch.build import LAUNCH_FILE, SETTINGS_FILE, SLURM_FILE
from planner.workflows.planning.export import Exported

DIFFERS = "The exported model differs from its config"


def show_export(exported: Exported, as_json: bool) -> None:
    for warning in exported.warnings:
        text.warn(warning)
    written, folder = exported.written, exported.folder
    if as_json:
        heading = {"to": exported.to, "version": exported.version, "folder": str(folder)}
        differences = [f"{DIFFERS}. {each}" for each in exported.differences]
        details = {
            "prediction": exported.prediction.model_dump(mode="json"),
            "notes": [*differences, *exported.warnings, *exported.notes],
            "requirements": exported.requirements,
        }
        print(to_json(heading | vars(written) | details), end="")
        return
    text.paragraph(f"Exported for {' '.join(filter(None, (exported.to, exported.version)))} to {folder}", bold=True)
    for difference in exported.differences:
        text.paragraph(f"{DIFFERS}. {difference}", "  ", bold=True)
    lists = {"Wrote": written.files, "Kept": written.kept, "Removed": written.removed, "Needs": exported.requirements}
    for label, names in lists.items():
        if names:
            text.paragraph(", ".join(names), f"  {label:<9}")
    if exported.notes:
        text.line()
    for note in exported.notes:
        text.paragraph(note, "Note: ")
    if written.unfilled:
        text.heading(f"Set these in {folder / SETTINGS_FILE}")
        for name, meaning in written.unfilled.items():
            text.paragraph(meaning, f"  {name:<15}")
    present = {*written.files, *written.kept}
    script = SLURM_FILE if SLURM_FILE in present else LAUNCH_FILE
    text.line()
    text.line(f"{'Then' if written.unfilled else 'Next'}: {text.command('bash', folder / script)}")
    if script == LAUNCH_FILE and exported.nodes > 1:
        numbers = "in hosts.txt" if "hosts.txt" in present else "with NODE_RANK and MASTER_ADDR set"
        text.paragraph(f"Run it on each of the {exported.nodes} nodes {numbers}, or export again with --slurm.")
