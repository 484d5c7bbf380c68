"""The one flow, from a target and its atlases to a judged result."""
