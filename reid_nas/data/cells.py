"""The cells of CSV files, as spreadsheets read and save them."""

import math
import re
import unicodedata

from reid_nas.system.files import FORMULA


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\ufeff\u200b"))


def number_of(cell: str, delimiter: str = ",") -> float:
    """NaN unless it is one. Between semicolons a comma is decimal; elsewhere it might group thousands."""
    comma = r",\d+" if delimiter == ";" else r",(?!\d{3}$)\d+"
    number = re.fullmatch(rf"[-+]?\d{{1,15}}(\.\d*|{comma})?([eE][-+]?0*\d)?", cell, re.ASCII)
    return float(cell.replace(",", ".")) if number else math.nan


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
