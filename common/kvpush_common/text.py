"""Makes another program's output, or a long list, fit to quote in a status or a report."""

MOST_QUOTED = 500
MOST_NAMED = 3


def plain_text(text: str) -> str:
    """Returns the text as one sentence of printable characters, cut short if it is long."""
    plain = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(plain) > MOST_QUOTED:
        return plain[:MOST_QUOTED].rsplit(" ", 1)[0] + " […]"
    return plain if plain.endswith("?") else plain.rstrip(".,") + "."


def first_few(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
