"""The only changes that ibstack makes to distributed's own code."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any

import distributed.scheduler
import distributed.versions
import distributed.worker


def cache_worker_versions() -> None:
    """Looking versions up tries imports that fail, and each failure searches the shared file system."""
    module: Any = distributed.worker
    module.get_versions = cache(distributed.versions.get_versions)
    module.get_versions()


class _ReplaceVersionCheck(ast.NodeTransformer):
    replaced = 0

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "version_module.error_message":
            return self.generic_visit(node)
        self.replaced += 1
        return ast.parse("self.compare_versions(versions)", mode="eval").body


def add_worker_with_one_comparison() -> Callable[..., Any]:
    """Scheduler.add_worker, but calling `self.compare_versions(versions)`.

    Dask's own lists the versions of every worker at each join, inside the method, where no hook reaches.
    """
    stock: Callable[..., Any] = distributed.scheduler.Scheduler.add_worker
    editor = _ReplaceVersionCheck()
    tree = editor.visit(ast.parse(textwrap.dedent(inspect.getsource(stock))))
    if editor.replaced != 1 or "versions" not in inspect.signature(stock).parameters:
        return stock
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, "<Scheduler.add_worker>", "exec"), vars(distributed.scheduler), defined)
    return defined["add_worker"]
