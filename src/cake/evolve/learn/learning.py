"""The outer loop: evidence becomes proposals, the gate judges them, and a person accepts one."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cake.evolve.agents import briefing
from cake.evolve.learn import deriving, evidence, margins, transfer
from cake.evolve.learn.deriving import Proposal, slug
from cake.evolve.learn.evidence import Group
from cake.evolve.learn.gate import Check, Gate
from cake.evolve.learn.harness import Change, Harness, Kind, Versions, cause_of
from cake.evolve.learn.tactics import Tactic
from cake.evolve.learn.timings import Timed, timed_measurements
from cake.evolve.modules import write_file

FORMAT, VERSION = "cake-proposal", 1
MODEL_ATTEMPTS = 3


class Learner:
    def __init__(self, versions: Versions, runs: Sequence[Path], tell: Callable[[str], None] = lambda _: None) -> None:
        versions.require_folder()
        self.versions, self.tell, self.runs = versions, tell, [str(run.resolve()) for run in runs]
        files = dict.fromkeys(path.resolve() for path in runs if path.is_file())
        self.samples = evidence.samples_of([path for path in runs if not path.is_file()])
        kept = [each for path in files for each in timed_measurements(path)]
        self.groups, self.gate = evidence.groups_of(self.samples), Gate(versions.in_force(), self.samples, kept)

    def describe_groups(self, attempts: int) -> list[dict[str, Any]]:
        """Each recurring group is reduced, and written to `evidence/`."""
        described = []
        for group in self.groups:
            row = {"signature": group.signature, "count": len(group.samples), "route": group.finding.route}
            described.append({**row, "message": group.finding.message, "file": None, "minimal": False})
            if group.recurring:
                self.tell(f"Reducing {group.signature}, which {len(group.samples)} candidates met.")
                path = self._reduced_path(group)
                source, minimal = evidence.reduce(group, attempts)
                write_file(path, source)
                described[-1] |= {"file": str(path), "minimal": minimal}
        return described

    def _reduced_path(self, group: Group) -> Path:
        return self.versions.folder / "evidence" / f"{slug(group.signature)}.py"

    def derive(self) -> list[dict[str, Any]]:
        return [*map(self.file, self.proposals())]

    def proposals(self) -> list[Proposal]:
        # Two signatures that the same candidates met need only one rule.
        by_members = {
            tuple(group.samples): group for group in reversed(self.groups) if group.finding.route == "verifier"
        }
        escaped = [group for group in by_members.values() if group.recurring]
        rules = [deriving.derive_rule(group, list(self.gate.corpus.values())) for group in escaped]
        proposals = [
            *filter(None, rules),
            *deriving.derive_calibrations([each for each in self.gate.timed if each not in self.gate.kept]),
            *deriving.derive_tactics(self.samples),
            *transfer.derive(self.gate.timed, self.gate.harness),
            *margins.derive(self.gate.timed, self.gate.harness),
        ]
        known = [(change.kind, change.body) for change in self.gate.harness.changes]
        return [each for each in proposals if (each.change.kind, each.change.body) not in known]

    def written(self, kind: Kind, name: str, text: str, signature: str | None, reason: str) -> Proposal:
        """A person's or a model's change, with its evidence found in the runs."""
        if not name.isidentifier():
            raise ValueError(f"a change is named after its file, and {name!r} is not a Python name")
        try:
            body: Any = text if kind in ("rule", "primitive") else json.loads(text)
            tactic = Tactic(name=name, **body) if kind == "tactic" else None
        except (ValueError, TypeError, AttributeError) as problem:
            raise ValueError(f"`{name}` is not a {kind} in JSON: {problem}") from None
        if tactic and tactic.moves:
            pairs = transfer.trials_of(tactic, transfer.steps(self.gate.timed))
            seen = _half([before for before, _ in pairs])
            names = [transfer.pair_name(pair) for pair in pairs if pair[0] in seen]
        elif tactic:
            trials = deriving.trials_of(tactic, self.samples)
            names = [f"{before.name}>{after.entry.id}" for before, after, _ in trials[::2]]
        elif kind == "calibration":
            (change := Change(kind, name, body)).validate()
            alone = Harness().with_change(change)
            touched = [each for each in self.gate.timed if transfer.corrected(alone, each) != each.model_us]
            names = [each.name for each in _half(touched or self.gate.timed)]
        else:
            asked = [
                each for each in self.groups if kind == "primitive" and evidence.missing_name(each.finding) == name
            ]
            groups = [each for each in self.groups if each.signature == signature] if signature else asked
            if not groups:
                signatures = ", ".join(group.signature for group in self.groups) or "none"
                raise ValueError(
                    f"name the failures that `{name}` answers with --evidence; these runs have {signatures}"
                )
            names = [sample.name for group in groups for sample in group.samples]
        return Proposal(Change(kind, name, body, reason), names)

    def ask(self, model: Any) -> list[dict[str, Any]]:
        """Have a model write a rule or a primitive for each recurring failure. The gate runs its code."""
        from cake.evolve.agents.model import Conversation, code_in

        conversation, filed = Conversation(model, lambda *_: None, self.tell), []
        for group in self.groups:
            missing = evidence.missing_name(group.finding)
            if not group.recurring or not (missing or group.finding.route == "verifier"):
                continue
            kind: Kind = "primitive" if missing else "rule"
            name, path = missing or slug(group.signature), self._reduced_path(group)
            source = path.read_text("utf-8") if path.exists() else group.samples[0].entry.text
            prompt = briefing.render(
                "proposal.md", kind=kind, name=name, finding=group.finding.describe(), source=source
            )
            document = None
            for failures in range(MODEL_ATTEMPTS):
                if text := code_in(conversation.attempt(prompt, [], lambda: False, None, failures)):
                    document = self.file(
                        self.written(kind, name, text, group.signature, f"Written by {model.model_name}.")
                    )
                    if document["passed"]:
                        break
                    prompt += f"\nThis attempt failed the gate:\n```\n{text}```\n{json.dumps(document['gate'])}\n"
            filed += [document] if document else []
        return filed

    def file(self, proposal: Proposal) -> dict[str, Any]:
        """Judge a proposal, and keep it with the judgement, whichever way that went."""
        proposal, checks = replace(proposal, runs=self.runs), self.gate.judge(proposal)
        document = {"format": FORMAT, "version": VERSION, **asdict(proposal), **_judgement(checks)}
        path = _proposal_path(self.versions, proposal.change.name)
        write_file(path, json.dumps(document, indent=2) + "\n")
        return {**asdict(proposal.change), **_judgement(checks), "file": str(path)}

    def accept(self, proposal: Proposal) -> dict[str, Any]:
        """Make it a new version, if it passes the gate."""
        document = self.file(proposal)
        if document["passed"]:
            self.versions.commit(self.versions.load().with_change(proposal.change).changes)
            self.gate.harness = self.gate.harness.with_change(proposal.change)
        return document


def _half(timed: Sequence[Timed]) -> list[Timed]:
    """Every other subject or, if there is only one, every other time."""
    subjects = sorted({each.subject for each in timed})
    return [each for each in timed if each.subject in subjects[::2]] if len(subjects) > 1 else list(timed[::2])


def _judgement(checks: Sequence[Check]) -> dict[str, Any]:
    return {"passed": all(check.passed for check in checks), "gate": [*map(asdict, checks)]}


def _proposal_path(versions: Versions, name: str) -> Path:
    return versions.folder / "proposals" / f"{name}.json"


def accept(versions: Versions, name: str) -> dict[str, Any]:
    """The gate runs again, against the harness as it is now. A stored verdict is never trusted."""
    path = _proposal_path(versions, name)
    if not path.is_file():
        names = ", ".join(sorted(each.stem for each in path.parent.glob("*.json"))) or "none"
        raise ValueError(f"there is no proposal `{name}` in {versions.folder}; there are {names}")
    try:
        stored = json.loads(path.read_bytes())
        if (stored["format"], stored["version"]) != (FORMAT, VERSION):
            raise ValueError(f"this release reads {FORMAT}, version {VERSION}")
        proposal = Proposal(Change(**stored["change"]), stored["evidence"], stored["runs"])
        proposal.change.validate()
    except (ValueError, KeyError, TypeError) as problem:
        raise ValueError(f"{path} cannot be read: {cause_of(problem)}") from None
    return Learner(versions, [*map(Path, proposal.runs)]).accept(proposal)


def describe_proposal(document: dict[str, Any]) -> str:
    verdict = "passes the gate" if document["passed"] else "is stopped by the gate"
    checks = [f"  {'yes' if each['passed'] else 'NO '}  {each['name']}: {each['detail']}" for each in document["gate"]]
    return "\n".join([f"{document['kind']} {document['name']} {verdict}. {document['reason']}", *checks])
