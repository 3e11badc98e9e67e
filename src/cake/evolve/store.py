"""A run on disk: one SQLite file with every candidate, finding, measurement and token.

Each evaluation is one transaction, so a process that is killed leaves it either whole or absent.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import shutil
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from cake.evolve.contracts import Contract
from cake.evolve.learn.harness import Harness, cause_of
from cake.evolve.records import LOST, OPEN, Arm, Candidate, Finding, Measurement, Screening, Status

VERSION = 2
"""Version 1 had one timed distribution, and no inputs of the user's. It is read and continued as it is."""
FILE = "run.sqlite"
HOME = ".cake"
"""The folder in which a workspace keeps its run."""
_JSON = ("parameters", "choices", "details", "samples_us", "by_inputs")
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE candidates (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, parent INTEGER REFERENCES candidates, proposer TEXT, note TEXT,
    source TEXT NOT NULL, entry TEXT, parameters TEXT, created REAL, tokens INTEGER, status TEXT DEFAULT 'proposed',
    entry_point TEXT DEFAULT '', choices TEXT DEFAULT '{}', family TEXT DEFAULT '', verdict TEXT DEFAULT '',
    estimate_us REAL, bottleneck TEXT DEFAULT '', compiled INTEGER DEFAULT 0, screened REAL);
CREATE TABLE programs (candidate INTEGER PRIMARY KEY REFERENCES candidates, zipped_json BLOB NOT NULL);
CREATE TABLE findings (
    candidate INTEGER REFERENCES candidates, stage TEXT, code TEXT, message TEXT, severity TEXT, line INTEGER, fix TEXT,
    route TEXT, details TEXT);
CREATE TABLE measurements (
    candidate INTEGER REFERENCES candidates, purpose TEXT, created REAL, status TEXT, time_us REAL, baseline TEXT,
    baseline_us REAL, error REAL, card TEXT, method TEXT, samples_us TEXT, by_inputs TEXT);
CREATE TABLE tokens (created REAL, model TEXT, input INTEGER, output INTEGER);
"""


@dataclass(frozen=True)
class Setup:
    """What is frozen when a run begins."""

    contract: Contract
    arm: Arm = "ir"
    harness: Harness = field(default_factory=Harness)
    modules: dict[str, str] = field(default_factory=dict)
    """The sources of the seed's neighbours, which candidates may import."""
    forbidden: dict[str, list[int]] | None = None
    """For a clean start, the fingerprints of the library's functions."""


@dataclass(frozen=True)
class Entry:
    """A candidate, and all that is known of it."""

    id: int
    candidate: Candidate
    status: Status
    tokens: int
    """How many the run had spent when this was proposed."""
    entry_point: str
    choices: dict[str, list[str]]
    family: str
    verdict: str
    estimate_us: float | None
    bottleneck: str
    compiled: bool
    findings: list[Finding]
    measurement: Measurement | None
    confirmation: Measurement | None
    held_back: bool = False
    """Its proof is incomplete, and the user has not allowed that to beat a finished one."""
    elsewhere: dict[str, float] = field(default_factory=dict)
    """Its times on other kinds of card than the run's latest. They rank nothing."""

    @property
    def open_questions(self) -> list[str]:
        return [found.message for found in self.findings if found.code == OPEN]

    @property
    def latest(self) -> Measurement | None:
        return self.confirmation or self.measurement

    @property
    def time_us(self) -> float | None:
        return self.latest.time_us if self.latest else None

    @property
    def valid(self) -> bool:
        return self.status in ("passed", "measured")

    @property
    def slow(self) -> bool:
        """It spills more than a few registers or serializes, which the cost model does not see."""
        return any(found.slow for found in self.findings)

    @property
    def rank(self) -> tuple[bool, int, float, int]:
        """Lower is better: measured times, then estimates, then what the compiler warned of; incomplete proofs last."""
        if self.time_us:
            return self.held_back, 0, self.time_us, self.id
        return self.held_back, 1 + self.slow, self.estimate_us or float("inf"), self.id

    @property
    def changed(self) -> dict[str, str]:
        return {name: self.choices[name][at] for name, at in self.candidate.parameters.items() if name in self.choices}

    @property
    def text(self) -> str:
        """The candidate as one file, with its parameters set."""
        settings = ", ".join(f"{name}={value}" for name, value in self.changed.items())
        footer = f"\n\n{self.entry_point} = {self.entry_point}.with_parameters({settings})\n"
        return self.candidate.source + footer * bool(settings)

    def to_json(self) -> dict[str, Any]:
        candidate, latest = self.candidate, self.latest
        return {
            "id": self.id,
            "status": self.status,
            "parent": candidate.parent,
            "proposer": candidate.proposer,
            "note": candidate.note,
            "parameters": self.changed,
            "family": self.family,
            "verdict": self.verdict or None,
            "tokens": self.tokens,
            "estimate_us": self.estimate_us,
            "bottleneck": self.bottleneck or None,
            "time_us": self.time_us,
            "speedup": latest.speedup if latest else None,
            "worst": latest.worst if latest else None,
            "findings": [asdict(found) for found in self.findings],
        }


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / FILE).is_file():
            raise ValueError(f"{folder} holds no run")
        with _naming(folder / FILE):
            self._db = sqlite3.connect(folder / FILE, timeout=60, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        if not 1 <= (version := self._value("PRAGMA user_version")) <= VERSION:
            raise ValueError(f"{folder / FILE} has schema version {version}, and this release reads 1 to {VERSION}")
        with _naming(folder / FILE):
            if (health := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise ValueError(health.splitlines()[-1])
            stored = json.loads(self._db.execute("SELECT value FROM settings WHERE name = 'setup'").fetchone()[0])
            parts = {"contract": _contract(stored["contract"], folder), "harness": Harness.from_json(stored["harness"])}
            self.setup = Setup(**{**stored, **parts})

    @staticmethod
    def create(folder: Path, setup: Setup, **settings: Any) -> Run:
        if (folder / FILE).exists():
            raise ValueError(f"{folder} already holds a run: continue it with --resume, or choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        if setup.contract.inputs:
            kept = Path("inputs", Path(setup.contract.inputs).name)
            (folder / kept).parent.mkdir(exist_ok=True)
            with contextlib.suppress(shutil.SameFileError):
                shutil.copyfile(setup.contract.inputs, folder / kept)
            setup = replace(setup, contract=replace(setup.contract, inputs=str(kept)))
        if Path(setup.contract.file).parent == folder.resolve():  # So that the folder can be moved.
            setup = replace(setup, contract=replace(setup.contract, file=Path(setup.contract.file).name))
        partial = folder / f"{FILE}.partial"
        partial.unlink(missing_ok=True)
        with _naming(folder / FILE), contextlib.closing(sqlite3.connect(partial)) as db:
            db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;")
            rows = {"setup": {**asdict(setup), "harness": setup.harness.to_json()}, **settings}
            with db:
                db.executemany("INSERT INTO settings VALUES (?, ?)", [(key, json.dumps(rows[key])) for key in rows])
        partial.replace(folder / FILE)
        return Run(folder)

    @contextlib.contextmanager
    def exclusive(self, *, wait: bool = False) -> Iterator[None]:
        """Two processes must not evaluate one run's candidates."""
        with (self.folder / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise ValueError(f"another process is working on {self.folder}") from None
            yield

    def setting(self, name: str, default: Any = None) -> Any:
        stored = self._value("SELECT value FROM settings WHERE name = ?", name)
        with _naming(self.folder / FILE):
            return default if stored is None else json.loads(stored)

    def set(self, name: str, value: Any) -> None:
        with self._writing():
            self._db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def counters(self, id: int) -> dict[str, Any] | None:
        """Those of a workspace's measured submission."""
        return self.setting(f"counters {id}")

    def set_counters(self, id: int, found: dict[str, Any]) -> None:
        self.set(f"counters {id}", found)

    def defers_simulation(self, candidate: Candidate) -> bool:
        """After a folder of seeds, the built-in search's candidates are only simulated once they lead."""
        return candidate.proposer in ("generator", "search", "tactic") and bool(self.setting("seeds"))

    def find(self, candidate: Candidate) -> int | None:
        return self._value("SELECT id FROM candidates WHERE key = ?", candidate.key)

    def add(self, candidate: Candidate) -> int:
        row = {**asdict(candidate), "key": candidate.key, "created": time.time(), "tokens": self.tokens}
        with self._writing():
            return self._insert("candidates", row)

    def screened(self, id: int, screening: Screening) -> None:
        row = {**vars(screening), "screened": time.time()}
        findings, programs, _ = map(row.pop, ("findings", "programs", "checked"))
        with self._writing():
            columns = ", ".join(f"{name} = ?" for name in row)
            self._db.execute(f"UPDATE candidates SET {columns} WHERE id = ?", (*map(_column, row.values()), id))
            if programs:
                self._insert("programs", {"candidate": id, "zipped_json": zlib.compress(json.dumps(programs).encode())})
            self._add_findings(id, findings)

    def measured(self, purpose: str, results: dict[int, Measurement]) -> None:
        """`purpose` is `search`, or `confirm` for the second measurement that a winner needs. The latest counts."""
        with self._writing():
            for id, measurement in results.items():
                row = {**vars(measurement), "candidate": id, "purpose": purpose, "created": time.time()}
                self._add_findings(id, row.pop("findings"))
                if not measurement.by_inputs:
                    del row["by_inputs"]
                self._insert("measurements", row)
                self._db.execute("UPDATE candidates SET status = ? WHERE id = ?", (measurement.status, id))

    def forget_losses(self) -> None:
        """Candidates whose worker died or hung were never judged, so they wait for their turn again."""
        with self._writing():
            for id, stage in self._db.execute(
                "SELECT candidate, stage FROM findings WHERE code = ?", [LOST]
            ).fetchall():
                status = "passed" if stage == "gpu" else "proposed"
                self._db.execute("UPDATE candidates SET status = ? WHERE id = ?", (status, id))
                self._db.execute("DELETE FROM measurements WHERE candidate = ?", [id])
            self._db.execute("DELETE FROM findings WHERE code = ?", [LOST])

    def spend(self, model: str, input: int, output: int) -> None:
        with self._writing():
            self._insert("tokens", {"created": time.time(), "model": model, "input": input, "output": output})

    @property
    def tokens(self) -> int:
        return self._value("SELECT COALESCE(SUM(input + output), 0) FROM tokens")

    def __len__(self) -> int:
        return self._value("SELECT COUNT(*) FROM candidates")

    def programs(self, id: int) -> list[str]:
        zipped = self._value("SELECT zipped_json FROM programs WHERE candidate = ?", id)
        with _naming(self.folder / FILE):
            return json.loads(zlib.decompress(zipped)) if zipped else []

    def entry(self, id: int) -> Entry:
        found = self.entries(id)
        if not found:
            raise ValueError(f"{self.folder} has no candidate {id}")
        return found[0]

    def entries(self, only: int | None = None) -> list[Entry]:
        def rows(table: str, column: str) -> Iterator[dict[str, Any]]:
            query = f"SELECT * FROM {table} WHERE :only IS NULL OR {column} = :only ORDER BY rowid"
            for row in self._db.execute(query, {"only": only}).fetchall():
                yield {key: json.loads(each or "{}") if key in _JSON else each for key, each in dict(row).items()}

        findings, measurements, entries = defaultdict(list), {}, []
        elsewhere: dict[int, dict[str, float]] = defaultdict(dict)
        card = self._value("SELECT card FROM measurements WHERE card != '' ORDER BY rowid DESC")
        strict = not self.setting("allow_incomplete")
        with _naming(self.folder / FILE):
            for row in rows("findings", "candidate"):
                findings[row["candidate"]].append(_record(Finding, row))
            for row in rows("measurements", "candidate"):
                if row["card"] and row["card"] != card:
                    elsewhere[row["candidate"]][row["card"]] = row["time_us"]
                else:
                    samples = tuple(row["samples_us"])
                    measurements[row["candidate"], row["purpose"]] = _record(Measurement, row, samples_us=samples)
            for row in rows("candidates", "id"):
                if (candidate := _record(Candidate, row)).key != row["key"]:
                    raise ValueError(f"candidate {row['id']} is not the text that was stored")
                entry = _record(
                    Entry,
                    row,
                    candidate=candidate,
                    compiled=bool(row["compiled"]),
                    findings=findings[row["id"]],
                    measurement=measurements.get((row["id"], "search")),
                    confirmation=measurements.get((row["id"], "confirm")),
                    held_back=strict and row["verdict"] == "incomplete",
                    elsewhere=elsewhere[row["id"]],
                )
                entries.append(entry)
        return entries

    def _value(self, query: str, *parameters: Any) -> Any:
        with _naming(self.folder / FILE):
            row = self._db.execute(query, parameters).fetchone()
        return row[0] if row else None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with _naming(self.folder / FILE), self._db:
            yield

    def _add_findings(self, id: int, findings: Iterable[Finding]) -> None:
        for found in findings:
            self._insert("findings", {"candidate": id, **vars(found)})

    def _insert(self, table: str, row: dict[str, Any]) -> int:
        query = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self._db.execute(query, [*map(_column, row.values())]).lastrowid or 0


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as problem:  # The disk is full, or the file is locked or read-only.
        raise OSError(f"{path} cannot be used: {problem}") from None
    except (sqlite3.DatabaseError, zlib.error, ValueError, KeyError, TypeError) as problem:
        raise ValueError(f"{path} is damaged or not a run: {cause_of(problem)}") from None


def _record(kind: Any, row: dict[str, Any], **others: Any) -> Any:
    return kind(**{each.name: row[each.name] for each in fields(kind) if each.name in row} | others)


def _contract(stored: dict[str, Any], folder: Path) -> Contract:
    choices = {name: tuple(map(tuple, stored.get(name, ()))) for name in ("shape", "dtypes")}
    files = {name: str((folder / stored[name]).resolve()) for name in ("inputs", "file") if stored.get(name)}
    return Contract(**{**stored, **choices, **files})


def _column(value: Any) -> Any:
    return json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else value


def winner(entries: Iterable[Entry]) -> Entry | None:
    """The best valid candidate. One that was measured twice comes before one that was measured once."""
    valid = [entry for entry in entries if entry.valid]
    return min(valid, key=lambda entry: (entry.held_back, entry.confirmation is None, entry.rank), default=None)


def population(entries: Iterable[Entry], size: int = 4) -> list[Entry]:
    """The best candidate of each of the best few families."""
    leaders: dict[str, Entry] = {}
    for entry in sorted((entry for entry in entries if entry.valid), key=lambda entry: entry.rank):
        leaders.setdefault(entry.family, entry)
    return list(leaders.values())[:size]
