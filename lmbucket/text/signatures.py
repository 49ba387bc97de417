"""What a file's first bytes say: how it is compressed, or that it is no text."""

import re
from typing import IO, Any

from xopen import xopen

SIGNATURE_BYTES = 10

# Each is long enough that no text begins with it. xopen's own test takes "BZh" for bzip2, and does
# not know the skippable frame with which zstd may open.
_COMPRESSIONS = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_DOCUMENTS = {
    rb"PK\x03\x04": "a zip archive, spreadsheet or Word file, not text; save it as text",
    rb"%PDF-\d\.\d ?[\r\n]": "a PDF file, not text; save it as text",
    rb"\{\\rtf1\\": "an RTF file, not text; save it as text",
    rb"PAR1\x15": "Parquet, which serves as a corpus or a table, and only as a plain file; "
    "name one",
}


def decompressed(source: Any) -> IO[bytes]:
    """Returns `source`, a binary file that can peek, behind the decompressor that it needs."""
    head = source.peek(SIGNATURE_BYTES)
    for compression, signature in _COMPRESSIONS.items():
        if re.match(signature, head):
            return xopen(source, "rb", threads=0, format=compression)
    return source


def other_document(head: bytes) -> str | None:
    """For a file that is no text, returns what it is and what to do about it; otherwise None."""
    for signature, problem in _DOCUMENTS.items():
        if re.match(signature, head):
            return problem
    return None
