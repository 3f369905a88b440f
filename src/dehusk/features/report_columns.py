"""Column names derived from other tools' reports: `cape_KIND:value` and `capa:namespace:rule`."""

import re

from dehusk.core.feature import Family, Feature

CAPE_KINDS = {
    "signature": "sandbox signature",
    "api": "at run time, calls",
    "resolved": "at run time, looks up",
    "file_read": "at run time, reads",
    "file_written": "at run time, writes",
    "file_deleted": "at run time, deletes",
    "key_read": "at run time, reads the registry at",
    "key_written": "at run time, writes the registry at",
    "key_deleted": "at run time, deletes from the registry",
    "command": "at run time, starts",
    "mutex": "at run time, uses the mutex",
    "service_created": "at run time, creates the service",
    "service_started": "at run time, starts the service",
    "domain": "at run time, looks up the domain",
    "port": "at run time, connects to the port",
}
CAPA_KINDS = {"capa": "capability", "capa_dynamic": "capability at run time"}
_NAME = re.compile(rf"cape_({'|'.join(CAPE_KINDS)}):(.+)|({'|'.join(CAPA_KINDS)}):([^:]*):(.+)", re.DOTALL)
# Signatures and rules that restate the output of an antivirus engine, a block list or a family rule.
_DETECTION_LABEL = re.compile(
    r"cape_signature:.*(?:antivirus|virustotal|clamav|yara|suricata|sigma|threatfox|spamhaus|urlhaus|blacklist|blocklist"
    r"|questionable|similarity|malware_?family|malscore|detected_threat|extracted_config|bad_certs|bad_ssl)"
    r"|capa(?:_dynamic)?:(?:nursery/)?malware-family"
)


def parse_report_column(name: str) -> Feature | None:
    """Return the CAPE or capa feature that `name` denotes, or None. A detection label is `Family.BOOKKEEPING`."""
    token = name.strip().lower()
    if not (match := _NAME.fullmatch(token)):
        return None
    if is_detection_label(token):
        return Feature(name, Family.BOOKKEEPING, token="antivirus")
    if match[1]:
        return Feature(name, Family.SANDBOX, token=token, location=CAPE_KINDS[match[1]], detail=match[2])
    return Feature(name, Family.CAPABILITY, token=token, location=CAPA_KINDS[match[3]] + ":", detail=match[5])


def is_detection_label(name: str) -> bool:
    """Return whether the lower-cased column `name` restates another detector's output, and so leaks the label."""
    return _DETECTION_LABEL.match(name) is not None
