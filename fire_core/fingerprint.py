"""Short, stable digests of bytes, and of the code that a function can execute."""

import ast
import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_ENTRY_POINT = re.compile(r"(fire_core(?:\.\w+)+)(?::(\w+))?")  # a string that names code to import on demand
_LOGGING_MODULES = {"fire_core.logs"}
_LOGGING_FUNCTIONS = {"log_message"}

Symbol = tuple[str, str]  # a module, and a top-level name in it or "" for all of them


def compute_digest(*parts: bytes | str) -> str:
    """Return 32 hex digits that depend on each part's content and length."""
    hasher = hashlib.sha256()
    for part in parts:
        content = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(content).to_bytes(8, "little"))
        hasher.update(content)
    return hasher.hexdigest()[:32]


def exclude_from_fingerprint[F](function: F) -> F:
    """Mark a function that cannot change its caller's stored result, such as one that only reports progress."""
    return function


@cache
def fingerprint_code(*entry_points: str) -> str:
    """Digest the top-level definitions that `entry_points` reference, transitively, without importing them.

    An entry point is "module:name", or "module" for all of its definitions. Comments, docstrings, formatting,
    log and error messages, and functions marked `exclude_from_fingerprint` do not count.
    """
    sources: dict[Symbol, str] = {}
    pending = [(module, name) for module, _, name in (entry_point.partition(":") for entry_point in entry_points)]
    for module, name in pending:
        parsed = _parse_module(module)
        if parsed is None or (name and name not in parsed.definitions):
            raise ValueError(f"entry point {module}:{name} does not exist")
    while pending:
        symbol = module, name = pending.pop()
        if symbol in sources or module in _LOGGING_MODULES or (parsed := _parse_module(module)) is None:
            continue
        statements = parsed.definitions.get(name, []) if name else parsed.all_statements
        if statements:
            statements = [*statements, *parsed.side_effects]
        elif name in parsed.imports:  # a re-export
            pending += parsed.imports[name]
        references = [reference for statement in statements for reference in parsed.find_references(statement)]
        # An imported name counts too: `from a import f` and `from b import f` give the same statements.
        sources[symbol] = "\n".join([*map(ast.unparse, statements), *sorted({":".join(r) for r in references})])
        pending += references
    return compute_digest(*(source for _, source in sorted(sources.items()) if source))


@dataclass
class _ParsedModule:
    name: str
    definitions: dict[str, list[ast.stmt]]  # by the top-level name that they bind
    imports: dict[str, list[Symbol]]  # by local name; includes imports inside functions
    side_effects: list[ast.stmt]  # top-level statements that bind no name

    @property
    def all_statements(self) -> list[ast.stmt]:
        return [statement for statements in self.definitions.values() for statement in statements]

    def find_references(self, node: ast.AST) -> list[Symbol]:
        """Return the top-level symbols that `node` may use. A local variable of the same name only adds to them."""
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in self.imports:
                return [symbol if symbol[1] else (symbol[0], attribute) for symbol in self.imports[name]]
            case ast.Name(id=name):
                return [(self.name, name)] if name in self.definitions else self.imports.get(name, [])
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                return [(entry_point[1], entry_point[2] or "")]
        return [symbol for child in ast.iter_child_nodes(node) for symbol in self.find_references(child)]


def _find_source_file(module: str) -> Path | None:
    if module.partition(".")[0] not in ("fire_core", "pipelines"):
        return None
    path = _ROOT.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


@cache
def _parse_module(module: str) -> _ParsedModule | None:
    """Return the module's normalized statements, or None if it is not part of this project."""
    file = _find_source_file(module)
    if file is None:
        return None
    normalizer = _Normalizer()
    tree = normalizer.visit(ast.parse(file.read_bytes(), file))
    parsed = _ParsedModule(module, defaultdict(list), normalizer.imports, [])
    for statement in tree.body:
        names = _get_bound_names(statement)
        for name in names:
            parsed.definitions[name].append(statement)
        if not names:
            parsed.side_effects.append(statement)
    return parsed


def _get_bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


class _Normalizer(ast.NodeTransformer):
    """Removes the syntax that cannot change a result, and collects the imports."""

    def __init__(self) -> None:
        self.imports: dict[str, list[Symbol]] = defaultdict(list)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            self.imports[alias.asname or module].append((module, ""))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:  # ruff forbids relative imports
            submodule = f"{node.module}.{alias.name}"
            symbol = (submodule, "") if _find_source_file(submodule) else (str(node.module), alias.name)
            self.imports[alias.asname or alias.name].append(symbol)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        return None if ast.unparse(node.test) == "TYPE_CHECKING" else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        match node.value:
            case ast.Constant():
                return None
            case ast.Call(func=ast.Name(id=name)) if name in _LOGGING_FUNCTIONS:
                return None
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call):
            node.exc.args = [argument for argument in node.exc.args if not _is_text(argument)]
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST | None:
        if exclude_from_fingerprint.__name__ in map(ast.unparse, node.decorator_list):
            return ast.copy_location(ast.parse(f"def {node.name}(): pass").body[0], node)
        return self.generic_visit(node)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
