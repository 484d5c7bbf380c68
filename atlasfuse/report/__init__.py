"""Reports as text: self-contained HTML, JSON and tables for the terminal."""
