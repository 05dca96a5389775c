"""Telling whether two warnings say the same."""

import re


def without_numbers(message: object) -> str:
    return re.sub(r"-?\d[\d.e+-]*", "", str(message))
