import random

import pytest

from jobs.contract.curate_settings import REDACTED_KINDS, CurateSettings
from jobs.contract.errors import Mistake
from jobs.data.curation.redaction import Redactor
from tests.data.curation.support import PROSE, Curated

RANDOM = "".join(random.Random(0).choices("abcdefghijkLMNOPQRSTUVWXYZ0123456789", k=80))
STAND_INS = {"email": "email@example.com", "ip": "192.0.2.1", "phone": "202-555-0100", "key": "REDACTED_KEY"}
FOUND = {
    "email": [
        "ann@mail.example.org",
        "o'brien+x@a-b.co.uk",
        "josé@correo.es",
        "A_1@EXAMPLE.COM",
        "ann%40gmail.com",
    ],
    "ip": ["8.8.8.8", "93.184.216.34"],
    "phone": [
        "+49 30 901820",
        "+1 (415) 555-2671",
        "(415) 555-2671",
        "415.555.2671",
        "+442079460958",
        "1-800-555-2671",
        "(415) 555 2671",
        "+49\u00a030\u00a012345678",
        "415\u2013555\u20132671",
    ],
    "key": [
        *(f"{start}{RANDOM[:36]}" for start in ("ghp_", "hf_", "sk-proj-", "sk_live_", "xoxb-", "nvapi-")),
        "AKIA" + RANDOM[:16].upper(),
        "AIza" + RANDOM[:35],
        f"eyJ{RANDOM[:20]}.eyJ{RANDOM[:30]}.{RANDOM[:40]}",
    ],
}
LEFT_ALONE = [
    "10.0.0.1 192.168.1.1 127.0.0.1 0.0.0.0 255.255.255.0 224.0.0.1 fe80::1 999.1.1.1 2001:db8::2",
    "version 1.2.3.4, v4.3.2.1, numpy==1.2.3.4, 1.3.6.1.4.1, Chrome/120.0.0.0, see section 3.1.2.4",
    "3.1.2.4. Locking",
    'y = x@self.weight +1000000007; AssemblyVersion("1.0.0.0")',
    "git@github.com:a/b.git icon@2x.png @app.route a@b.transpose(0) react@18.2.0",
    "2024-01-15 12:30:45 +0200, x+1234567890, +3.14159265358, 978-3-16-148410-0, 1990-2020, pages 123-4567",
    "the task-specific-fine-tuning-of-models, sk-learn-is-a-library-for-learning, hf_hub_download",
    "Tell 1234567 people to call 2024-01-15 a day. The hotel 12345678.",
]


def redacted(text):
    new, counts = Redactor(REDACTED_KINDS, {})(text.encode())
    return new.decode(), dict(zip(REDACTED_KINDS, counts, strict=True))


@pytest.mark.parametrize(("kind", "value"), [(kind, each) for kind, own in FOUND.items() for each in own])
def test_each_is_replaced_whole_and_counted_once_and_its_stand_in_stays(kind, value):
    for form in ("{}", "Use {}.", "<{}>, then", "联系{}谢谢", 'x="{}"\n'):
        new, counts = redacted(form.format(value))
        assert (new, counts) == (form.format(STAND_INS[kind]), dict.fromkeys(REDACTED_KINDS, 0) | {kind: 1})
        assert not any(redacted(new)[1].values())


def test_what_is_known_by_its_surroundings_is_replaced():
    pem = "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----"
    for form, value, stand_in in [
        (pem, f"{RANDOM[:64]}\n{RANDOM[:10]}==", "REDACTED_KEY"),
        ("AWS_SECRET_ACCESS_KEY = '{}'", RANDOM[:40], "REDACTED_KEY"),
        ("Tel.: {} (office)", "030 / 901 820", "202-555-0100"),
        ("Secret access key:   {}", RANDOM[:40], "REDACTED_KEY"),
        (pem, f"> {RANDOM[:64]}<br>\n> {RANDOM[:10]}", "REDACTED_KEY"),
        (r"x\n{}\n", f"AKIA{RANDOM[:16].upper()},{RANDOM[:40]}", "REDACTED_KEY"),
        (r"x\n{}\n", f"sk-{RANDOM[:40]}", "REDACTED_KEY"),
        ("{}(work)", "ann@gmail.com", "email@example.com"),
        ("client-{0} or ip == {0}", "81.2.69.142", "192.0.2.1"),
        ("Tél. : {}", "01 42 68 53 00", "202-555-0100"),
        ("Call me at {}!", "4155552671", "202-555-0100"),
        ("from [{}]:443", "2606:4700:4700::1111", "2001:db8::1"),
    ]:
        assert redacted(form.format(value))[0] == form.format(stand_in)


@pytest.mark.parametrize("text", LEFT_ALONE)
def test_what_only_looks_alike_is_left_alone(text):
    assert redacted(text)[0] == text


def test_only_kept_documents_are_counted_and_no_example_shows_a_value(tmp_path):
    letter = f"Write to ann@mail.example.org or bob@mail.example.org. {PROSE}"
    found = Curated(
        tmp_path,
        [letter, letter, "eve@mail.example.org", f"8.8.8.8 {PROSE[::-1]}"],
        filters="length:30-",
        redact=True,
    )
    assert found.confirmed[0]["drops"]["redacted"] == {"key": 0, "email": 2, "ip": 1, "phone": 0}
    examples = [each["text"] for each in found.scanned[0]["examples"] + found.confirmed[0]["examples"]]
    assert [text[:26] for text in examples] == ["email@example.com", "Write to email@example.com"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("pass", "must return the new text, and gave None"),
        ("1 / 0", "on the text 'to email@example.com' in line 2"),
    ],
)
def test_a_function_that_goes_wrong_is_named_and_shows_no_value(tmp_path, source, problem):
    files = {"own.py": f"def new(text):\n    {source}"}
    with pytest.raises(Mistake, match=f"own.py:new .*{problem}"):
        Curated(tmp_path, ["to ann@mail.example.org"], redact="email,own.py:new", filter_files=files)


def test_kinds_may_be_plural_and_a_misspelt_one_is_refused():
    assert CurateSettings(redact="emails, IPs, keys").redact == ["email", "ip", "key"]
    with pytest.raises(ValueError, match='Did you mean "email"'):
        CurateSettings(redact=["e-mail"])
