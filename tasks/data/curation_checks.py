"""What curation refuses: settings that can't work, and filters that all but empty a corpus."""

from collections import Counter

from jobs.contract.curation import EXAMPLES_A_RULE, Scanned
from jobs.contract.data import DataSettings
from jobs.contract.errors import Mistake
from jobs.contract.filters import LANGUAGE, STOP_WORDS_RULE, registration_of

_LEAST_JUDGED = 20
"""Of fewer documents, a share tells nothing."""
_MOST_WITHOUT_STOP_WORDS = 0.25


def check_rules_suit_format(data: DataSettings) -> None:
    if data.format == "text" or not (settings := data.curate):
        return
    rewriting = [f"filters: {name}" for name in settings.filters if registration_of(name).clean]
    if unsuited := rewriting + [
        key for key in ("block_domains", "quality", "redact") if getattr(settings, key)
    ]:
        raise Mistake(f"data.curate.{unsuited[0]} is for text, and the data's format is {data.format}.")


def require_addresses(data: DataSettings, shards: dict[str, Scanned]) -> None:
    lacking = (name for name, shard in shards.items() if shard.documents and not shard.addressed)
    if data.needed_url_field and (name := next(lacking, "")):
        raise Mistake(
            f'data.curate.block_domains can\'t work: no document of {name} has "{data.needed_url_field}". '
            "Name the field in data.url_field, or put such files in a corpus with block_domains: []."
        )


def refuse_emptying(most: float, shards: list[Scanned]) -> None:
    """Stop if the filters removed more than this share of the corpus, or of one language that is wanted."""
    documents, rules = sum(shard.documents for shard in shards), Counter[str]()
    for shard in shards:
        rules.update(shard.rules.get("filtered", {}) | shard.rules.get(LANGUAGE, {}))
    if most == 1 or documents < _LEAST_JUDGED:
        return
    foreign, left = rules[STOP_WORDS_RULE], documents - rules.total()
    if foreign > max(left, _MOST_WITHOUT_STOP_WORDS * documents):
        problem = f"{foreign:,} of {documents:,} documents lack English stop words, which gopher asks for"
        raise _emptied(problem, Counter({STOP_WORDS_RULE: foreign}), shards)
    if rules.total() > most * documents:
        raise _emptied(f"the filters remove {rules.total():,} of {documents:,} documents", rules, shards)
    for language in sorted({name for shard in shards for name in shard.languages}):
        seen, removed = map(
            sum, zip(*(shard.languages.get(language, (0, 0)) for shard in shards), strict=True)
        )
        if seen >= _LEAST_JUDGED and removed > most * seen:
            others = Counter({rule: n for rule, n in rules.items() if not rule.startswith(f"{LANGUAGE}: ")})
            raise _emptied(
                f'the filters remove {removed:,} of {seen:,} documents in "{language}"', others, shards
            )


def _emptied(problem: str, rules: Counter[str], shards: list[Scanned]) -> Mistake:
    lines = [f"data.curate.filters: {problem}."]
    for rule, count in rules.most_common(3):
        examples = [each.text for shard in shards for each in shard.examples if each.rule == rule]
        lines += [
            f"{rule} ({count:,}), such as:",
            *(f"  {text[:100]!r}" for text in examples[:EXAMPLES_A_RULE]),
        ]
    advice = (
        f"If the text isn't English, name its language in a filter such as {LANGUAGE}:de, which turns off "
        "the rules for English. If this is what you want, set data.curate.max_removed to 1. The scan is kept."
    )
    return Mistake("\n".join([*lines, advice]))
