"""Prints commands.md from the command line's own help: `make docs`."""

import click

from atlasfuse.cli import COMMANDS, main

INTRODUCTION = """\
# Commands

<!-- Made by `make docs` from the command line's help. -->

Results go to stdout or `-o`; messages and progress go to stderr. Exit status 0 means that every output is
complete, 2 is a usage error, and 1 is any other failure. Outputs appear whole or not at all, and never
replace an input or labels that you edited. The same inputs give the same bytes for any `--threads`.

In brackets after a method's option are the methods that take it, with their defaults. An option that the
chosen method would ignore is an error.
"""


def flags(records):
    return ", ".join(f"`{record[0].split()[0].rstrip(',')}`" for record in records)


def reference():
    parts, shown = [INTRODUCTION], {}
    root = click.Context(main, info_name="atlasfuse", terminal_width=110, max_content_width=110)
    for name in COMMANDS:
        command = main.get_command(root, name)
        context = click.Context(command, root, name)
        formatter = context.make_formatter()
        command.format_usage(context, formatter)
        command.format_help_text(context, formatter)
        records = [
            option.get_help_record(context) for option in command.params if isinstance(option, click.Option)
        ]
        if new := [record for record in records if record not in shown]:
            with formatter.section("Options"):
                formatter.write_dl(new)
        parts.append(f"## {name}\n\n```text\n{formatter.getvalue()}```\n")
        for owner in dict.fromkeys(shown[record] for record in records if record in shown):
            shared = [record for record in records if shown.get(record) == owner]
            others = [record for record, first in shown.items() if first == owner and record not in shared]
            listed = flags(shared) if len(shared) <= len(others) else "all options"
            exceptions = f" but {flags(others)}" if 0 < len(others) < len(shared) else ""
            parts.append(f"As for [{owner}](#{owner}): {listed}{exceptions}.\n")
        shown = dict.fromkeys(records, name) | shown
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
