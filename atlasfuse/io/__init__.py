"""Every file that atlasfuse reads or writes passes through here. docs/formats.md states the rules."""
