"""The types and small array tools that everything else shares."""
