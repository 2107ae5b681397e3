"""Finding email addresses, public IP addresses, phone numbers and keys in UTF-8 text.

Each pattern begins with a plain character and looks behind from there, since `re` is far quicker so.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator

Spans = Iterator[tuple[int, int, bytes]]
"""Where each starts and stops, and what takes its place. The stand-ins are reserved for examples."""

_EMAIL, _IPV4, _IPV6, _PHONE, _KEY = (
    b"email@example.com",
    b"192.0.2.1",
    b"2001:db8::1",
    b"202-555-0100",
    b"REDACTED_KEY",
)
_ACCENT = rb"[\xc3-\xc5][\x80-\xbf]"
_AFTER_THE_MAILBOX = rb"((?:(?:[A-Za-z0-9-]|%b){1,63}\.){1,8})([A-Za-z]{2,24})(?![A-Za-z0-9])" % _ACCENT
_DOMAINS = [re.compile(at + _AFTER_THE_MAILBOX) for at in (b"@", b"%40")]
_USUAL_ENDINGS = re.compile(rb"(?i)[a-z]{2}|com|org|net|edu|gov|mil|int|info|biz")
_MODULES = (b"self.", b"np.", b"torch.")
"""In code, `a@b.c` is a product of matrices."""
_MAILBOX = re.compile(rb"(?:\w|%b)(?:[\w.%%+'-]|%b)*\Z" % (_ACCENT, _ACCENT))
_FILE_ENDINGS = frozenset(b"png jpg jpeg gif svg webp js css json service socket timer".split())
_DOTTED = re.compile(rb"\.(?<=\d\.)\d{1,3}\.\d{1,3}\.\d{1,3}(?![0-9A-Za-z]|\.\d)")
_FIRST_OCTET = re.compile(rb"(?<![0-9A-Za-z])(?<!\d\.)\d{1,3}\Z")
_BEFORE_A_VERSION = re.compile(
    rb"(?i)(?:(?:version|\b(?:ver|v|release|build|firmware|section|sec|chapter|clause|table|figure|ec|oid))"
    rb"s?[ .:=\"'(-]*|\w[=~<>]=|\xc2\xa7 ?|(?:chrome|firefox|safari|edg)/)\Z"
)
_HEADING = re.compile(rb"(?m)^[ #]*\d\d?(?:\.\d\d?){3}\.? +[A-Z][a-z]")
_COLONS = re.compile(rb":(?<=\b[23][0-9a-fA-F]{3}:)(?:[0-9a-fA-F]{0,4}:){1,6}[0-9a-fA-F]{1,4}(?!\w)")
_WIDE_SEPARATORS = re.compile(rb"\xc2\xa0|\xe2\x80[\x89\x90-\x93\xaf]")
"""No-break spaces and dashes."""
_INTERNATIONAL = re.compile(
    rb"\+(?<![\w+)]\+)[1-9]\d{0,14}(?:(?:[ ./_-]{0,3}\(\d{1,4}\)[ ._-]{0,3}|[ ./-]|_{2,3})\d{1,10}){0,6}"
)
_AMERICAN_ENDS = [
    re.compile(rb"%b(?<=[2-9]\d\d%b)\d{4}(?!\w|[.-]\d)" % (each, each)) for each in (b"-", rb"\.", b"___")
]
_AREA_CODE = re.compile(rb"(?<!\w)(?<!\d[.-])(?:\+?1[ .-])?(?:\([2-9]\d\d\) ?|[2-9]\d\d(?:[ .-]|___))\d{3}\Z")
_BRACKETED = re.compile(rb"\((?<!\w\()[2-9]\d\d\)[ _]{0,3}[2-9]\d\d[ _]{1,3}\d{4}(?!\d)")
_AFTER_A_LABEL = (
    rb"[a-z]{0,5}(?: (?:number|no|is|us|me|at|on)\b){0,3}[ _.:#]{1,6}(\(?\d(?:[ _./()-]{0,3}\d){6,14})"
)
_LABELS = (
    b"phone",
    b"tel(?<![a-z]tel)(?!l)",
    "tél".encode(),
    b"fax",
    b"call(?<![a-z]call)(?![a-z])",
    b"mobil",
)
_LABELLED = [re.compile(label + _AFTER_A_LABEL) for label in _LABELS]
_DATE_OR_DECIMAL = re.compile(
    rb"\+?\d+\.\d+|\d{4}-\d\d-\d\d.*|\d\d[./]\d\d[./]\d{4}.*|\d{4} ?- ?(?:19|20)\d\d"
)
_KEYS = {
    # The bytes that a match has before its first character, by the group that matched.
    re.compile(
        rb"_(?:(?<=gh[pousr]_)([A-Za-z0-9]{36,255})|(?<=hf_)([A-Za-z0-9]{34,40})|(?<=github_)(pat_\w{60,255})"
        rb"|(?<=[sr]k_)((?:live|test)_[A-Za-z0-9]{20,255})|(?<=npm_)([A-Za-z0-9]{36}))"
    ): (3, 2, 6, 2, 3),
    re.compile(
        rb"-(?:(?:(?<=\bsk-)|(?<=\\[nrt]sk-))((?=[\w-]{0,80}[A-Za-z0-9]{16})[\w-]{20,255})"
        rb"|(?<=xox[abeprs]-)([A-Za-z0-9-]{20,255})|(?<=glpat-|nvapi-)([\w-]{20,255})"
        rb"|(?<=pypi-)(AgE[\w-]{50,400}))"
    ): (2, 4, 5, 4),
    # AWS's own file of credentials has the secret in the next cell.
    re.compile(rb"A(?<![A-Z]A)([KS]IA[A-Z0-9]{16}(?:[,:][A-Za-z0-9/+]{40})?(?!\w)|Iza[\w-]{35})"): (0,),
    re.compile(rb"(eyJ[\w-]{10,500}\.eyJ[\w-]{10,8000}\.[\w-]{10,})"): (0,),
}
_AWS_SECRET = re.compile(rb"secret[_ -]?(?:access[_ -]?)?key[\\\"'\s:=]{1,40}([a-z0-9/+]{40})(?![a-z0-9/+])")
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----\s*"
    # Up to its end line, or as far as its lines go where a page has cut it short.
    rb"((?s:.{16,16000}?)(?=-----END [A-Z ]{0,20}PRIVATE)|[\w+/=]{16,}(?:\s+[\w+/=]{16,})*)"
)


def _emails(text: bytes) -> Spans:
    for domain in (each for pattern in _DOMAINS for each in pattern.finditer(text)):
        mailbox = _MAILBOX.search(text, max(0, domain.start() - 64), domain.start())
        if not mailbox or mailbox[0] == b"git" or domain[2].lower() in _FILE_ENDINGS:
            continue
        is_code = len(mailbox[0]) < 3 or domain[1].startswith(_MODULES) or text.startswith(b"(", domain.end())
        if _USUAL_ENDINGS.fullmatch(domain[2]) or not is_code:
            yield mailbox.start(), domain.end(), _EMAIL


def _ips(text: bytes) -> Spans:
    for rest in _DOTTED.finditer(text):
        if first := _FIRST_OCTET.search(text, max(0, rest.start() - 3), rest.start()):
            start = first.start()
            if _is_public(text[start : rest.end()]) and not _is_a_version_or_heading(text, start):
                yield start, rest.end(), _IPV4
    for rest in _COLONS.finditer(text):
        if _is_public(text[rest.start() - 4 : rest.end()]):
            yield rest.start() - 4, rest.end(), _IPV6


def _is_a_version_or_heading(text: bytes, start: int) -> bool:
    before = max(0, start - 16)
    line = max(before, text.rfind(b"\n", before, start) + 1)
    heading = _HEADING.match(text, line)
    return bool(_BEFORE_A_VERSION.search(text, before, start) or (heading and heading.end() > start))


def _is_public(address: bytes) -> bool:
    try:
        parsed = ipaddress.ip_address(address.decode())
    except ValueError:
        return False
    return parsed.is_global and not parsed.is_multicast


def _phones(text: bytes) -> Spans:
    # As many underscores as they have bytes, so that all places stay.
    text = text if text.isascii() else _WIDE_SEPARATORS.sub(lambda wide: b"_" * len(wide[0]), text)
    yield from ((*number.span(), _PHONE) for number in _BRACKETED.finditer(text))
    for number in _INTERNATIONAL.finditer(text):
        digits = len(number[0].translate(None, b"+ _./()-"))
        # With no separator, it is as often a term of a sum.
        if (11 if digits == len(number[0]) - 1 else 9) <= digits <= 18 and not _DATE_OR_DECIMAL.fullmatch(
            number[0]
        ):
            yield *number.span(), _PHONE
    for end in (each for pattern in _AMERICAN_ENDS for each in pattern.finditer(text)):
        if area := _AREA_CODE.search(text, max(0, end.start() - 13), end.start()):
            yield area.start(), end.end(), _PHONE
    lowered = text.lower()
    for number in (each for pattern in _LABELLED for each in pattern.finditer(lowered)):
        if not _DATE_OR_DECIMAL.fullmatch(number[1]):
            yield *number.span(1), _PHONE


def _keys(text: bytes) -> Spans:
    for pattern, reaches in _KEYS.items():
        for key in pattern.finditer(text):
            yield key.start() - reaches[(key.lastindex or 1) - 1], key.end(), _KEY
    for key in (*_AWS_SECRET.finditer(text.lower()), *_PRIVATE_KEY.finditer(text)):
        yield key.start(1), key.start(1) + len(key[1].rstrip()), _KEY


_FINDERS: dict[str, Callable[[bytes], Spans]] = {"key": _keys, "email": _emails, "ip": _ips, "phone": _phones}


def replaced(text: bytes, kind: str) -> tuple[bytes, int]:
    """The text with all of one kind replaced, and how many that were."""
    pieces, done = [], 0
    for start, stop, stand_in in sorted(_FINDERS[kind](text), key=lambda span: (span[0], -span[1])):
        if start >= done and text[start:stop] != stand_in:
            pieces += [text[done:start], stand_in]
            done = stop
    return (b"".join([*pieces, text[done:]]) if pieces else text), len(pieces) // 2
