"""Numbers as people and models write them, read whole and exactly: sign, separators, scale and unit."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_LOOK_ALIKES = str.maketrans("−－．％⁄’‘“”０１２３４５６７８９", "--.%/''\"\"0123456789")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Each turns notation for a number, or markup around one, into plain text. Other LaTeX stays.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\!\s*", ","),
        (r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:text|math|mbox)[a-z]*\s*\{([^{}]*)\}", r" \1"),
        (r"\^\s*\{?\\circ\}?|\\degree", "°"),
        (r"\\?\$|\\[()\[\]!]|\\(?:left|right|displaystyle)\b|(?<![\w)])\*\*|\*\*(?![\w(])|[`€£¥₹]", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\%", "%"),
        (r"\\approx", "="),
        (r"\\times|\\cdot(?!s)", "×"),
        (r"(?<=\d)(?=\\[dtc]?frac)", " "),  # A mixed number.
        (r"\\[dtc]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))", r"\1\2/\3\4"),
        (r"\^\{\s*([-+]?\d+)\s*\}", r"^\1"),
        (r"(?<=\d)\s*[×x*·]\s*10\^\(?([-+]?\d+)\)?", r"e\1"),
        (r"(?<![\w.,])10\^([-+]?\d+)", r"1e\1"),
        (r"(?<![\w)])–(?=\d)", "-"),
        (r"[ \t\u00a0]+", " "),
    )
]
_DECIMAL = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![A-Za-z.])\.[0-9]+"
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A minus belongs to the number unless it joins two things, as in "3-4".
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![A-Za-z0-9)}}])-|\b(?:minus|negative)[ ])?
    (?: (?:(?P<whole>[0-9]+)[ ](?:and[ ])?(?=[0-9]+/))?
        (?P<top>{_DECIMAL})[ ]?/[ ]?(?P<bottom>(?=[0.,]*[1-9])(?:{_DECIMAL}))
      | (?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?) )
    (?:[ ](?P<scale>{"|".join(_SCALES)})\b)?""",
    re.VERBOSE,
)
_SMALL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|"
    "seventeen|eighteen|nineteen"
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split("|"))}
_WORDS |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split("|"))}
_SPELLED = re.compile(rf"(?<!no )\b(?:(?:{_TENS})(?:[- ](?:{_SMALL}))?|{_SMALL})\b", re.IGNORECASE)

# A unit's symbol, and its other spellings without a plural's s.
_UNIT_SPELLINGS = {
    "%": "percent|per cent",
    "°": "degree|°c|°f",
    "mm": "millimeter|millimetre",
    "cm": "centimeter|centimetre",
    "m": "meter|metre",
    "km": "kilometer|kilometre",
    "inch": "inche",
    "ft": "foot|feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter|millilitre",
    "l": "liter|litre",
    "s": "sec|second",
    "min": "minute",
    "h": "hr|hour",
    "day": "day",
    "week": "week",
    "month": "month",
    "year": "yr",
    "dollar": "usd",
    "cent": "¢",
    "am": "a.m",
    "pm": "p.m",
    "mi/h": "mph",
    "km/h": "kph",
}
_UNITS = {name: symbol for symbol, names in _UNIT_SPELLINGS.items() for name in (symbol, *names.split("|"))}
_UNIT_NAME = "|".join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))
_UNIT = re.compile(
    rf" ?(?:(?P<shape>square|sq\.?|cubic) )?(?P<name>{_UNIT_NAME})s?(?![a-z])(?:\^(?P<power>[23]))?"
    rf"(?:(?:/| per )(?P<per>{_UNIT_NAME})s?(?![a-z])(?P<per_power>\^2)?)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    unit: str | None
    start: int  # In the text that it was found in.
    end: int

    def equals(self, other: "Quantity") -> bool:
        """For a gold answer and a reply's. A unit may be left out, but not changed.

        25% is both 25 and 0.25, as data sets differ on that. A bare gold below 1 is taken for a share.
        """
        if self.unit and other.unit:
            return (self.value, self.unit) == (other.value, other.unit)
        if self.unit == "%":
            return other.value in (self.value, self.value / 100)
        if other.unit == "%":
            return self.value == other.value / 100 or (self.value == other.value and abs(self.value) >= 1)
        return self.value == other.value


def plain_characters(text: str) -> str:
    """An accent is one character or two, and a minus or a digit has several, depending on the keyboard."""
    return unicodedata.normalize("NFC", text).translate(_LOOK_ALIKES)


def plain_text(text: str) -> str:
    """Without Markdown, currency signs and the LaTeX that only typesets."""
    text = re.sub("[¼-¾⅐-⅞]", lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), text)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: "^" + power[0].translate(_SUPERSCRIPTS), text)
    text = plain_characters(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def with_digits(text: str) -> str:
    """Numbers below a hundred that are spelled out in English, as digits."""

    def digits(number: re.Match[str]) -> str:
        return str(sum(_WORDS.get(word, 0) for word in re.split("[- ]", number[0].lower())))

    return _SPELLED.sub(digits, text)


def quantities(text: str) -> list[Quantity]:
    """Every number in a `plain_text`, with the unit that follows it."""
    found = []
    for number in _NUMBER.finditer(text):
        unit = _UNIT.match(text, number.end())
        found.append(Quantity(_value(number), unit and _symbol(unit), number.start(), (unit or number).end()))
    return found


def as_quantity(answer: str) -> Quantity | None:
    """An answer that is one number and no more, but for a unit or the name of what is counted."""
    text = plain_text(answer).removeprefix("+").removesuffix(".")
    found = quantities(text)
    if len(found) != 1 or found[0].start or not re.fullmatch(r"(?: [a-z]{3,}s)?", text[found[0].end :]):
        return None
    if found[0].unit is None and "$" in answer and not answer.rstrip().endswith("$"):
        return Quantity(found[0].value, "dollar", 0, found[0].end)
    return found[0]


def _value(number: re.Match[str]) -> Fraction:
    def part(name: str) -> Fraction:
        return Fraction(Decimal((number[name] or "0").replace(",", "")))

    value = part("whole") + part("top") / part("bottom") if number["top"] else part("decimal")
    value *= _SCALES.get(number["scale"], 1)
    return -value if number["minus"] else value


def _symbol(unit: re.Match[str]) -> str:
    symbol = _UNITS.get(unit["name"].lower(), unit["name"])
    if unit["shape"]:
        symbol += "^3" if unit["shape"].lower() == "cubic" else "^2"
    elif unit["power"]:
        symbol += "^" + unit["power"]
    if unit["per"]:
        symbol += "/" + _UNITS.get(unit["per"].lower(), unit["per"]) + (unit["per_power"] or "")
    return symbol
