"""The cells of CSV files, as spreadsheets read and save them."""

import math
import re
import unicodedata

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\ufeff\u200b"))


def number_of(cell: str, delimiter: str = ",") -> float:
    """NaN unless it is one. Between semicolons a comma is decimal; elsewhere it might group thousands."""
    comma = r",\d+" if delimiter == ";" else r",(?!\d{3}$)\d+"
    number = re.fullmatch(rf"[-+]?\d{{1,15}}(\.\d*|{comma})?([eE][-+]?0*\d)?", cell, re.ASCII)
    return float(cell.replace(",", ".")) if number else math.nan


def guard(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a label as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
