"""What `inspect` found, for the terminal, HTML and CSV."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from atlasfuse.evaluate.columns import size_text
from atlasfuse.io.tables import format_table
from atlasfuse.quality.aliases import Alias
from atlasfuse.quality.inventory import Inventory, Patient
from atlasfuse.quality.oddities import Oddity
from atlasfuse.report import page as html
from atlasfuse.report.findings import some
from atlasfuse.report.tables import Table, printable


@dataclass(frozen=True)
class Inspection:
    source: str
    inventory: Inventory
    oddities: Sequence[Oddity]
    aliases: Sequence[Alias]
    warnings: Sequence[str]

    def sentences(self) -> list[str]:
        """Each oddity once, with its structures and all its patients."""
        groups = defaultdict(list)
        for each in self.oddities:
            groups[each.what, each.labels].append(each.patient.name + f" ({each.detail})" * bool(each.detail))
        return [
            f"{what}: {' and '.join(map(self.inventory.title, labels))}{' in ' * bool(labels)}{some(own)}."
            for (what, labels), own in groups.items()
        ]

    def patients(self) -> Table:
        odd = {each.patient for each in self.oddities}
        rows = [
            [p.name, *_grid(p), len(p.drawn.keys() & self.inventory.structures.keys())]
            for p in self.inventory.patients
        ]
        flagged = [patient in odd for patient in self.inventory.patients]
        return Table(["patient", "voxels", "spacing mm", "structures"], rows, 3, flagged)

    def structures(self) -> Table:
        inventory, rows = self.inventory, []
        for label, structure in inventory.structures.items():
            having = [patient for patient in inventory.patients if label in patient.drawn]
            volumes = [patient.drawn[label].volume_ml for patient in having]
            sizes = (
                (inventory.usual(label, "volume_ml"), min(volumes), max(volumes))
                if having
                else [float("nan")] * 3
            )
            others = sorted({patient.spelt.get(label, "") for patient in having} - {structure.name, ""})
            words = [
                inventory.title(label),
                some(others, 4),
                structure.kind,
                inventory.left_out.get(label, ""),
            ]
            rows.append([*words, f"{len(having)} of {len(inventory.patients)}", *map(size_text, sizes)])
        header = ["structure", "also spelt", "type", "left out as", "patients", "median ml", "least", "most"]
        return Table(header, rows, 4)

    def text(self) -> str:
        odd = [f"- {printable(sentence)}" for sentence in self.sentences()]
        parts = [
            self.patients(),
            self.structures(),
            "\n".join(["What is odd:", *odd]) if odd else "No structure is odd.",
        ]
        if self.aliases:
            parts += [
                f"Drafted aliases, which --save-aliases writes:\n{Table(Alias._fields, self.aliases, 3)}"
            ]
        return "\n\n".join(map(str, parts))

    def csv(self) -> str:
        """A row for each patient. A structure's cell is its volume in ml: 0 if empty, and blank if absent."""
        inventory, rows = self.inventory, []
        for patient in inventory.patients:
            odd = [
                " ".join([f"{each.what}:", *map(inventory.title, each.labels), each.detail]).strip(": ")
                for each in self.oddities
                if each.patient is patient
            ]
            volumes = dict.fromkeys(patient.empty, 0.0) | {
                k: own.volume_ml for k, own in patient.drawn.items()
            }
            cells = [float(f"{volumes[k]:.6g}") if k in volumes else None for k in inventory.structures]
            rows.append([patient.name, *_grid(patient), "; ".join(odd), *cells])
        return format_table(
            ["patient", "voxels", "spacing_mm", "odd", *map(inventory.title, inventory.structures)], rows
        )

    def html(self) -> str:
        inventory, sentences = self.inventory, self.sentences()
        figures = (
            (len(inventory.patients), "patients"),
            (len(inventory.structures), "structures"),
            (len(sentences), "oddities"),
        )
        parts = [html.cards(figures)]
        for title, items in (("What is odd", sentences), ("Warnings", self.warnings)):
            parts += [html.section(title, html.bullets(items))] * bool(items)
        legend = html.note("In ml. A shaded cell is odd, and a blank one was not contoured.")
        parts += [html.section("Volumes", legend, self._matrix())]
        parts += [html.section("Structures", html.table(*self.structures()))]
        parts += [html.section("Drafted aliases", html.table(Alias._fields, self.aliases, 3))] * bool(
            self.aliases
        )
        return html.page(
            "Atlas set", self.source, *parts, html.section("Patients", html.table(*self.patients()))
        )

    def _matrix(self) -> object:
        odd = {(each.patient, label): each.what for each in self.oddities for label in each.labels}

        def cell(patient: Patient, label: int) -> object:
            text = (
                size_text(patient.drawn[label].volume_ml, 1)
                if label in patient.drawn
                else "empty" * (label in patient.empty)
            )
            return html.tag("mark", text, title=odd[patient, label]) if (patient, label) in odd else text

        patients = self.inventory.patients
        rows = [[self.inventory.title(k), *(cell(p, k) for p in patients)] for k in self.inventory.structures]
        return html.table(["structure", *(patient.name for patient in patients)], rows)


def _grid(patient: Patient) -> list[str]:
    return [
        " x ".join(f"{part:.4g}" for part in parts) for parts in (patient.grid.shape, patient.grid.spacing)
    ]
