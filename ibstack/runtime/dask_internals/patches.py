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


class _Editor(ast.NodeTransformer):
    replaced = 0

    def edited(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """A method of the scheduler, or the stock one if it no longer has what is to be replaced."""
        tree = self.visit(ast.parse(textwrap.dedent(inspect.getsource(stock))))
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(tree, f"<{stock.__qualname__}>", "exec"), vars(distributed.scheduler), defined)
        return defined[stock.__name__] if self.replaced else stock

    def replacement(self, code: str) -> ast.expr:
        self.replaced += 1
        return ast.parse(code, mode="eval").body


class _ReplaceVersionCheck(_Editor):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "version_module.error_message":
            return self.generic_visit(node)
        return self.replacement("self.compare_versions(versions)")


class _ReplaceLoopsOverWorkers(_Editor):
    def visit_For(self, node: ast.For) -> ast.AST:
        if ast.unparse(node.iter) == "self.workers":
            node.iter = self.replacement("self.workers_to_tell(address)")
        return self.generic_visit(node)


def add_worker_with_one_comparison() -> Callable[..., Any]:
    """Scheduler.add_worker, but calling `self.compare_versions(versions)`.

    Dask's own lists the versions of every worker at each join, inside the method, where no hook reaches.
    """
    stock: Callable[..., Any] = distributed.scheduler.Scheduler.add_worker
    return _ReplaceVersionCheck().edited(stock) if "versions" in inspect.signature(stock).parameters else stock


def remove_worker_with_few_told() -> Callable[..., Any]:
    """Scheduler.remove_worker, but telling only `self.workers_to_tell(address)`. Dask's own tells every worker."""
    return _ReplaceLoopsOverWorkers().edited(distributed.scheduler.Scheduler.remove_worker)
