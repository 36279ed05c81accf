"""One stream of words from the command line and the batch files it names; each word knows where it is."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tilework.errors import InvalidArguments


class BadInput(Exception):
    """A mistake in the command line or a batch file, with its place."""


class Word(NamedTuple):
    text: str
    file: Path | None = None
    line: int = 0

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Lay the block's InvalidArguments at this word's door."""
        try:
            yield
        except InvalidArguments as error:
            place = f"{self.file}:{self.line}: " if self.file else ""
            raise BadInput(f"{place}{self.text:.300}: {error}") from None


def expand(words: Iterable[Word], open_files: tuple[Path, ...] = ()) -> Iterator[Word]:
    """The words, with each `--batch=FILE` replaced by those of the file."""
    for word in words:
        name, _, value = word.text.partition("=")
        if name != "--batch" or not value:
            yield word
            continue
        file = word.file.parent / value if word.file else Path(value)
        with word.blamed():
            text = _read(file)
            if any(map(file.samefile, open_files)):
                raise InvalidArguments("this batch file includes itself")
        yield from expand(_split(text, file), (*open_files, file))


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidArguments(f"cannot read {file}: {error.strerror}") from None
    except ValueError:
        raise InvalidArguments(f"{file} is not UTF-8 text") from None


def _split(text: str, file: Path) -> Iterator[Word]:
    unfinished = ""  # a trailing backslash glues a word to the next
    for number, line in enumerate(text.split("\n"), start=1):
        for piece in line.partition("#")[0].split():
            if piece.endswith("\\"):
                unfinished += piece[:-1]
            else:
                yield Word(unfinished + piece, file, number)
                unfinished = ""
    if unfinished:
        yield Word(unfinished, file, number)
