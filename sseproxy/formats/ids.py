"""Stand-ins for names and ids that a provider would refuse."""

import re
from hashlib import sha256
from string import ascii_letters, digits

SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_ALPHABET = ascii_letters + digits


def digest(text: str, length: int) -> str:
    hashed = sha256(text.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in hashed[:length])
