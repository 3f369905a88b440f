"""The report's terms. Each is defined beside the first text that uses it, and again in the glossary section."""

import re
from collections.abc import Collection
from typing import NamedTuple

from dehusk.core.taxonomy import Concept, Verdict


class Term(NamedTuple):
    pattern: str  # a regular expression for the term's uses, matched at a word boundary in any case
    definition: str


VERDICT_DEFINITIONS = {
    Verdict.ARTIFACT: "can change while the program does the same thing",
    Verdict.BEHAVIOUR: "describes what the program does",
    Verdict.LEAK: "reveals the label",
    Verdict.UNKNOWN: "the evidence does not say what it measures",
}
CONCEPT_DEFINITIONS = {
    Concept.CERTIFICATE: "the code signature and its certificates, or having no signature",
    Concept.TOOLCHAIN: "traces of the compiler, linker, runtime library or framework",
    Concept.PACKING: "compression or encryption by a packer, and its unpacking code",
    Concept.METADATA: "header fields: timestamps, checksums, versions, sizes",
    Concept.TEXT: "embedded text: version information, manifests",
    Concept.LAYOUT: "byte layout: padding, pointer tables, byte histograms",
    Concept.API: "functions that the program's own code calls",
    Concept.CODE: "instructions or capabilities of the program's own code",
    Concept.INDICATOR: "strings that name an action, such as a Run key",
    Concept.DYNAMIC: "what the program did in a sandbox",
    Concept.LEAK: "a label, hash, source or antivirus result among the inputs",
    Concept.UNKNOWN: "features whose meaning the evidence does not show",
}
TERMS = {
    "wrapper, artifact": Term(
        r"wrapper|artifact",
        "Whatever can change while the program does the same thing: packer, installer, certificate, compiler, header "
        "fields. A feature that measures the wrapper is an artifact.",
    ),
    "behaviour": Term(r"behaviour", "What the program does: the functions it calls, its code, its actions when run."),
    "leak": Term(r"leak", "An input that reveals the label and is unavailable for a new file."),
    "decision share": Term(
        r"decision share|share of (?:the model's )?decisions|model's decisions",
        "How much one concept accounts for the difference between flagged and unflagged files. dehusk gives an "
        "unflagged file the feature values of a flagged one, a concept at a time, and counts which step changes the "
        "prediction. (For a model that reads bytes, it overwrites them instead.) The shares sum to 100%.",
    ),
    "flagged": Term(r"flag(?:s|ged)", "Predicted malicious. Each row of the data is one file."),
    "wrapping tool": Term(
        r"wrapped cop|wrapping tool",
        "A packer, installer builder or signing tool. A wrapped copy is the same program after such a tool.",
    ),
    "slice": Term(r"slice", "The files that share one value of an attribute, such as one compiler."),
    "concept": Term(
        r"concept|decision share|model's decisions",
        "What a feature measures, such as the certificate, packing or API calls.",
    ),
    "verdict": Term(r"verdict", "A feature's class: artifact, behaviour, leak or unknown. Its concept determines it."),
    "contribution": Term(
        r"contribution",
        "One feature's part of the score difference between flagged and unflagged files. Over all features, the "
        "percentages sum to 100%.",
    ),
    "UB, PB, UM, PM": Term(
        r"(?-i:[UP][BM])\b",
        "Categories of files: unpacked benign, packed benign, unpacked malicious, packed malicious.",
    ),
    "B, M": Term(r"(?-i:[BM])\b(?![-'])", "Benign and malicious files, where it is not known which are packed."),
    "inferred packing": Term(
        r"[UP][BM][\w ]* \(inferred|\w inferred (?=\d)",
        "Where the data have no packing label, it is estimated from the features.",
    ),
    "mix": Term(
        r"mix(?:es)?\b|composition|\d+:\d+:\d+:\d+",
        "The ratio of unpacked benign, packed benign, unpacked malicious and packed malicious rows, also called a "
        "composition. 5:0:0:5 is half unpacked benign and half packed malicious.",
    ),
    "the paper": Term(
        r"the paper",
        "'Beyond the Wrapper: Identifying Artifact Reliance in Static Malware Classifiers using TRUSTEE', whose "
        "experiments `dehusk study` repeats.",
    ),
    "run": Term(r"runs\b|run \d|(?:each|first) run", "One repetition, with its own sample of rows and its own seed."),
    "balanced accuracy": Term(
        r"balanced accuracy", "The mean of the accuracy on benign and on malicious rows. Guessing scores 50%."
    ),
    "worst error": Term(r"worst (?:category's )?error", "The error rate in the category where it is highest."),
    "mitigation": Term(r"mitigation", "A change to training that is meant to reduce reliance on the wrapper."),
    "provisional": Term(
        r"provisional", "The validation rows were too few to confirm the gain, so check it on your own data."
    ),
    "common test set": Term(r"common test set", "A fifth of the rows, set aside first to test every run's model."),
    "cohort": Term(r"cohort", "The rows drawn for one run, in the proportions of its mix."),
    "held-out": Term(r"held-out", "Rows that dehusk did not train on. An audit of a supplied model trains on none."),
    "grade": Term(
        r"grade",
        "How a feature's concept is known, strongest first: analyst (a person's override), observed (located in the "
        "files' bytes), measured (from its correlations in the data), inferred (from its name) or none.",
    ),
    "proxy": Term(r"prox(?:y|ies)", "A feature so strongly correlated with another that it can take its place."),
    "surrogate tree": Term(
        r"surrogate|TRUSTEE",
        "A small decision tree trained to imitate the model, by the TRUSTEE method. Its features correlate with the "
        "model's predictions, but the model may not read them.",
    ),
    "importance": Term(r"importance", "A feature's weight in the surrogate trees. Importances sum to 100%."),
    "fidelity": Term(r"fidelity", "How often a surrogate tree gives the model's prediction."),
    "score reliance": Term(
        r"(?-i:Reliance on)|score reliance",
        "How far the score moves when some columns are permuted between rows, as a share of how far it moves when all "
        "are. These values need not sum to 100%.",
    ),
    "minimum accuracy": Term(
        r"minimum accuracy", "The accuracy that the paper required before it analysed a model. It affects no exit code."
    ),
    "n-gram": Term(r"n-gram", "A short sequence of consecutive bytes or instructions."),
    "hash bucket": Term(
        r"bucket",
        "One of EMBER's columns, into which several names are hashed together. The hash gives each name a sign, so "
        "a size can be negative.",
    ),
    "F1": Term(r"(?-i:F1)\b", "The harmonic mean of precision and detection rate."),
    "AUC": Term(r"AUC\b", "The chance that a malicious row scores above a benign one."),
    "stale": Term(r"stale\b", "Measured before the latest overrides. Run the command again with --verdicts."),
}


class TermTracker:
    """Tracks which terms a document has defined so far."""

    def __init__(self) -> None:
        self._undefined_terms = dict(TERMS)
        self._undefined_concepts = {name: text for name, text in CONCEPT_DEFINITIONS.items() if name != Concept.LEAK}

    def define_new_concepts(self, names: Collection[str]) -> dict[str, str]:
        """Return the definitions of the concepts in `names` that are not defined yet, by concept."""
        concepts = [concept for concept in self._undefined_concepts if concept in names]
        texts = [self._undefined_concepts.pop(concept) for concept in concepts]
        return {concept: f"{text[0].upper()}{text[1:]}." for concept, text in zip(concepts, texts, strict=True)}

    def define_new_terms(self, text: str) -> dict[str, str]:
        """Return the definitions, by term, of the terms that `text` is the first to use."""
        names = [
            name for name, term in self._undefined_terms.items() if re.search(rf"(?i)(?<!\w)(?:{term.pattern})", text)
        ]
        return {name: self._undefined_terms.pop(name).definition for name in names}
