"""Recognition of columns that are not static features: labels, identifiers and other detectors' outputs."""

import re

_DIGEST = r"(?:md5|sha(?:1|224|256|512)?)(?:sum|hash)?"
_SUBJECT_PREFIX = r"(?:sample|file|binary|pe)?"

# kind: (description, pattern over the normalised name). The first match takes precedence.
_KINDS = {
    "malicious": ("the class label", r"(?:is|label)?(?:malicious|malware|infected|ismal)(?:label|flag)?"),
    "benign": ("the class label, inverted", r"(?:is)?(?:benign|legitimate|legit|goodware|clean)(?:label|flag)?"),
    "label": (
        "the class label",
        r"(?:true|binary|class|target|actual)?(?:labels?|class|target|verdict)|classification|y|ytrue|groundtruth",
    ),
    "packed": ("the packing label", r"(?:is|has)?(?:packed|packer)(?:label|flag)?|packing"),
    "group": ("the group of related samples", rf"group(?:id)?|(?:unpacked|original|parent){_SUBJECT_PREFIX}{_DIGEST}"),
    "wrapper": ("the wrapper of a copy", r"wrapper"),
    "hash": ("the file's hash", rf"{_SUBJECT_PREFIX}(?:hash|(?:hash)?{_DIGEST}(?:name)?)"),
    "identifier": (
        "an identifier",
        rf"(?:unpacked|original)?{_SUBJECT_PREFIX}(?:id|uid|uuid|guid)|{_SUBJECT_PREFIX}name|sample|file|mostsimilar.*"
        r"|tlsh|ssdeep|sdhash|vhash|authentihash|fuzzy(?:hash)?",
    ),
    "path": ("the file's path", rf"(?:full|relative)?{_SUBJECT_PREFIX}path|fullname|folder|filelocation"),
    "row_number": (
        "a row number",
        r"index|idx|unnamed\d+(?:level\d+)?|indexlevel\d+|level0|row(?:id|no|num|number|index)?|s(?:r|erial)?no",
    ),
    "corpus": (
        "a score or flag from assembling the corpus",
        r"(?:unpacked|max)?similarity(?:score)?|corrupt(?:ed)?|(?:is)?duplicate|split|subset|fold|cluster(?:id)?",
    ),
    "packer_name": (
        "a restatement of the packing label",
        r"packers|packer(?:name|type|family|id|label|source|version|signature|detected)s?.*|dpicmpx|peid.*|identify"
        r"|packed(?:static|dynamic|source|by|with|evidence|reason|confidence).*|(?:is)?(?:un|not)packed|protector",
    ),
    "toolchain_name": ("the name of the file's compiler", r"toolchainname"),
    "wrapper_name": ("the name of the file's wrapper", r"wrappername"),
    "antivirus": (
        "a verdict from antivirus engines or another detector",
        r"(?:malicious|benign|malware)(?:vt|family|type|category|name|class|score)|virustotal.*|avclass\d?.*"
        r"|(?:vt|av|num|total)?(?:positives|detections?(?:ratio|rate|count|name)?)|(?:vt|av)(?:score|labels?|ratio)"
        r"|vt(?:malicious|total|verdict|result|count)|family(?:name|label|id|confidence)?|(?:type|category)label|ransomwarefamily|category|threat(?:name|label|type)"
        r"|threatgroup|fileproperty|behaviou?r|exploit|prediction|predicted(?:label|class)?|ypred",
    ),
    "source": ("the sample's source", r"(?:data|sample|label)?source|origin|dataset|feed|collection|corpus"),
    "date": (
        "the date on which the sample was seen",
        r"(?:first|last)(?:seen|submission|submitted|analysis|scan)(?:date|time|at)?(?:utc|converted|iso)?"
        r"|appeared|date|week(?:id)?"
        r"|(?:submission|collection|scan|seen|download)(?:date|time)|date(?:added|seen|collected)|month",
    ),
}
_ALIASES = re.compile("|".join(f"(?P<{kind}>{aliases})" for kind, (_, aliases) in _KINDS.items()))
_DUPLICATE_NAME = re.compile(r"(.+)\.\d")  # the name that readers give a duplicate column: "label.1"
_SEPARATORS = re.compile(r"[\W_]+")


def normalise_name(name: str) -> str:
    """Return `name` in lower case without separators, so that `Size_Of_Code` equals `sizeof.code`."""
    return _SEPARATORS.sub("", name.lower())


def get_bookkeeping_kind(name: str) -> str | None:
    """Return the bookkeeping kind of the column `name`, such as "label" or "hash", or None if it has none."""
    if not name.strip():
        return "row_number"
    if name.lower().startswith("attribute_"):
        return "attribute"
    match = _ALIASES.fullmatch(normalise_name(name))
    if not match and (duplicate := _DUPLICATE_NAME.fullmatch(name)):
        match = _ALIASES.fullmatch(normalise_name(duplicate[1]))
    return match.lastgroup if match else None


def describe_bookkeeping_kind(kind: str) -> str:
    """Return a noun phrase for `kind`, a result of `get_bookkeeping_kind`."""
    return _KINDS[kind][0] if kind in _KINDS else "a fact recorded about the row"
