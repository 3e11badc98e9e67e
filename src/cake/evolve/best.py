"""Writing a run's winner as a file that `cake check` takes. What a user has edited is never overwritten."""

from __future__ import annotations

import re
from pathlib import Path

from cake.evolve.modules import write_file
from cake.evolve.store import Entry, Run, winner


def write_best(run: Run) -> Path | None:
    """`best.py`, beside the modules that it imports; or `best_ID.py`, if the user has changed `best.py`."""
    entries, path = run.entries(), _usual_path(run)
    best, edited = winner(entries), path in edited_files(run, entries)
    if best is None:
        if not edited:
            path.unlink(missing_ok=True)
        return None
    path = path.with_stem(f"best_{best.id}") if edited else path
    for file, text in {**_modules(run, best), path: standalone(run, best)}.items():
        if not file.exists() or (file == _usual_path(run) and _text(file) != _plain(text)):
            write_file(file, text)
    return path


def edited_files(run: Run, entries: list[Entry]) -> list[Path]:
    """Those that hold a text which the run did not write."""
    best, path = winner(entries), _usual_path(run)
    written = {file: [text] for file, text in _modules(run, best).items()} if best else {}
    written[path] = [standalone(run, entry) for entry in entries]
    if best:
        written[path.with_stem(f"best_{best.id}")] = [standalone(run, best)]
    return [file for file, texts in written.items() if file.exists() and _text(file) not in map(_plain, texts)]


def standalone(run: Run, entry: Entry) -> str:
    """Its text, naming its entry point, and adding to `cake` the learned primitives that it uses."""
    lines = entry.text.splitlines(keepends=True)
    first = next((at for at, line in enumerate(lines) if re.match(r"(import|from) cake\b", line)), 0)
    used = _primitives(run, entry)
    lines[first:first] = [f"import cake\nimport {name}\n\ncake.{name} = {name}.{name}\n\n" for name in used]
    return "".join(lines) + (f'\n__all__ = ["{entry.entry_point}"]\n' if entry.entry_point else "")


def _usual_path(run: Run) -> Path:
    return run.folder / f"best.{'py' if run.setup.arm == 'ir' else 'cu'}"


def _primitives(run: Run, entry: Entry) -> dict[str, str]:
    own = run.setup.harness.own_modules
    return {name: text for name, text in own.items() if re.search(rf"\b{name}\b", entry.text)}


def _modules(run: Run, entry: Entry) -> dict[Path, str]:
    return {run.folder / f"{name}.py": text for name, text in {**run.setup.modules, **_primitives(run, entry)}.items()}


def _text(path: Path) -> str:
    return _plain(path.read_text("utf-8", errors="replace"))


def _plain(text: str) -> str:
    return "\n".join(text.splitlines())
