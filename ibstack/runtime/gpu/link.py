"""A GPU node's line to the scheduler."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

from ibstack.runtime.agent.gpu_supervisor import GpuSupervisor
from ibstack.runtime.agent.link import AgentLink


class GpuLink(AgentLink):
    def __init__(self, supervisor: GpuSupervisor, directory: Path):
        super().__init__(cast(Any, supervisor), directory)
        self._news = supervisor.news

    async def _answer(self, operation: str, arguments: dict[str, Any]) -> Any:
        return self._news() if operation == "ping" else await super()._answer(operation, arguments)

    async def plugin_add(self, pickled: bytes, name: str) -> None:
        """GPU workers have real nannies, which get their plugins from the scheduler."""
