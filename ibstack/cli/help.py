"""The help of a command that takes many settings: first the options that most people need, and then the rest in groups."""

from typing import Any

import typer.core

COMMON = "Common options"
_GROUPS = {
    COMMON: "workers threads memory-per-worker time partition account python-env image name wait dry-run detach",
    "Workers": "workers-per-node min-workers pools resources preload dask",
    "Growing and shrinking": "adapt adapt-wait renew retire-before max-replacements idle-timeout startup-timeout",
    "Slurm": "qos constraint reservation cluster exclusive min-time nodes-per-job here check site",
    "Software, files and variables": "prologue env pass-env bind contain scratch runs-dir copy-image image-stores",
    "Network": "shuffle protocol rdma interface dashboard",
    "Security": "dashboard-secret require-authentication trusted-keys",
    "GPUs": "gpus-per-node cpu-workers cpu-partition cpu-constraint cpu-options",
    "Settings from elsewhere": "config profile set like",
}
_OTHERS = "Other options"
_GROUP_OF = {f"--{flag}": group for group, flags in _GROUPS.items() for flag in flags.split()}


class GroupedHelp(typer.core.TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        order = list(_GROUP_OF)
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *_GROUPS, _OTHERS)}
        parameters = sorted(self.get_params(ctx), key=lambda p: order.index(p.opts[0]) if p.opts[0] in order else 0)
        for parameter in parameters:
            is_argument = parameter.param_type_name == "argument"
            if row := parameter.get_help_record(ctx):
                sections["Arguments" if is_argument else _GROUP_OF.get(parameter.opts[0], _OTHERS)].append(row)
        for name, rows in sections.items():
            if rows:
                with formatter.section(name):
                    formatter.write_dl(rows)
