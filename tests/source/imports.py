"""Which of a crate's files use which, from their `use` lines."""

import re
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"^(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)


def paths(tree: str) -> Iterator[Module]:
    """`a::{b, c as d}` gives `a::b` and `a::c`."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\w+|[{},*]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                yield prefixes[-1] + path
            path = ()
            if token == "}":
                prefixes.pop()
        else:
            path += (token,)


class Crate:
    """The files of a crate, but for its tests."""

    def __init__(self, source: Path) -> None:
        self.texts: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            if file.stem not in ("tests", "fuzz", "loom_models"):
                parts = file.relative_to(source).with_suffix("").parts
                self.texts[parts[:-1] if file.stem in ("lib", "mod") else parts] = file.read_text()

    def home(self, module: Module, path: Module) -> Module | None:
        """The file that defines what `path` names in `module`, or `None` for another crate's."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.texts:
            return None
        for part in path:
            if part == "crate":
                module = ()
            elif part == "super":
                module = module[:-1]
            elif (*module, part) in self.texts:
                module = (*module, part)
            elif part != "self":
                imported = (it for _, tree in USE.findall(self.texts[module]) for it in paths(tree) if it[-1] == part)
                return next((self.home(module, it) for it in imported), module)
        return module

    def graph(self) -> dict[Module, set[Module]]:
        """What each file uses. To pass a name on with `pub use` is not to use it."""
        graph = {}
        for module, text in self.texts.items():
            homes = {
                self.home(module, path) for public, tree in USE.findall(text) if not public for path in paths(tree)
            }
            graph[module] = {home for home in homes if home is not None and home != module}
        return graph
