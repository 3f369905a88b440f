"""The engine of a study: plan compositions, execute runs, and answer the paper's three research questions."""
