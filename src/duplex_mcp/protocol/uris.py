"""Comparing resource URIs."""

import re
from urllib.parse import quote


def normal_uri(uri: str) -> str:
    """One spelling for `app://café` and `app://caf%c3%a9`: some clients percent-encode what a server listed."""
    return re.sub("%[0-9a-fA-F]{2}", lambda escape: escape[0].upper(), quote(uri, safe="%:/?#[]@!$&'()*+,;={}"))
