"""Any text as LaTeX that prints it, with pdflatex's own fonts and no package."""

import re
import unicodedata

_SPECIALS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    # After the end of a row or a rule, these would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_TEXT_SYMBOLS = {"–": "{--}", "—": "{---}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "…": r"\dots{}"}
_TEXT_SYMBOLS |= {"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "æ": r"\ae{}", "Æ": r"\AE{}"}
_TEXT_SYMBOLS |= {"œ": r"\oe{}", "Œ": r"\OE{}", "ı": r"\i{}"}
_MATHS = {"×": r"\times", "−": "-", "±": r"\pm", "·": r"\cdot", "‖": r"\|", "√": r"\surd", "∞": r"\infty", "⁄": "/"}
_MATHS |= {"≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "≠": r"\neq", "→": r"\rightarrow", "←": r"\leftarrow"}
_MATHS |= {"∇": r"\nabla", "∂": r"\partial", "⊗": r"\otimes", "ℓ": r"\ell", "†": r"^\dagger", "°": r"^\circ"}
# fmt: off
_GREEK_NAMES = [
    "alpha", "beta", "gamma", "delta", "varepsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda", "mu", "nu",
    "xi", "mathit{o}", "pi", "rho", "varsigma", "sigma", "tau", "upsilon", "varphi", "chi", "psi", "omega",
    "Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Upsilon", "Phi", "Psi", "Omega",
]
# fmt: on
_MATHS |= {
    letter: "\\" + name for letter, name in zip("αβγδεζηθικλμνξοπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES, strict=True)
}
_KNOWN = _SPECIALS | _TEXT_SYMBOLS | {character: f"${code}$" for character, code in _MATHS.items()}
# TeX has no names for the Greek capitals that look like Latin ones.
_KNOWN |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True))
# By combining mark.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc"))
_SCRIPTS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}


def _character(character: str) -> str:
    if character in _KNOWN:
        return _KNOWN[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    if (plain := unicodedata.normalize("NFKC", character)) != character:  # Such as ², µ or ½.
        script = _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0], "")
        return f"{script}{{{latex(plain)}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def latex(text: str) -> str:
    """A character that those fonts lack is printed as its code point, as in [U+512A]."""
    pieces = re.split(r"(?<=([-',]))(?=\1)", unicodedata.normalize("NFC", text))[::2]  # A pair would be a ligature.
    return "{}".join("".join(map(_character, piece)) for piece in pieces)
