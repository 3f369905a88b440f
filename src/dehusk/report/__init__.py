"""Rendering of a result as HTML, Markdown, terminal text, CSV, LaTeX and figures."""
