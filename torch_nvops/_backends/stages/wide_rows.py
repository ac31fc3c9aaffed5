from typing import NamedTuple


class Chunking(NamedTuple):
    widest: int

    def chunks_of(self, width: int) -> int:
        return 0


def in_chunks(code, chunking):
    return code
