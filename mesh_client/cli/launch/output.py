"""Shows the ranks' output as torchrun does, and writes the files of `--redirects` and `--tee`."""

import os
import string
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mesh_api.v1.logs_pb2 import Writing
from mesh_client.controller import printer

_FILE_NAMES = {1: "stdout.log", 2: "stderr.log"}
_TEE_PREFIX = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Streams:
    """A choice of output streams, each a sum of 1 for stdout and 2 for stderr."""

    everywhere: int = 0
    by_local_rank: Mapping[int, int] = field(default_factory=dict)

    def has(self, local_rank: int, descriptor: int) -> bool:
        """Whether that stream of that rank is chosen."""
        return bool(self.by_local_rank.get(local_rank, self.everywhere) & descriptor)

    def __bool__(self) -> bool:
        return bool(self.everywhere or any(self.by_local_rank.values()))


@dataclass(frozen=True)
class OutputSettings:
    """torchrun's choices for the ranks' output."""

    directory: str
    redirected: Streams
    teed: Streams
    shown: set[int] | None
    """The local ranks whose output is shown. None for all."""
    prefix: str
    """A template for the start of each line that is teed. Empty for torchrun's."""

    def make_directory(self, run_id: str) -> Path | None:
        """Make the directory for one run's files, if it has any."""
        if self.directory == os.devnull or not (self.directory or self.redirected or self.teed):
            return None
        if self.directory:
            os.makedirs(self.directory, exist_ok=True)
        prefix = f"{run_id.replace('/', '_')[:100]}_"
        made = Path(tempfile.mkdtemp(prefix=prefix, dir=self.directory or None)).absolute()
        if self.redirected and not self.directory:
            print(f"mesh: the ranks' output goes to {made}", file=sys.stderr)
        return made


class RankOutput:
    """Takes the output of one attempt's ranks, on the printer's thread."""

    def __init__(
        self, settings: OutputSettings, role: str, ranks_per_host: int, directory: Path | None
    ) -> None:
        self._settings = settings
        self._role = role
        self._ranks_per_host = ranks_per_host
        self._directory = directory
        self._taggers = {1: printer.Tagger(), 2: printer.Tagger()}

    def write(self, writing: Writing) -> None:
        """Show some of one rank's output, or add it to that rank's file, or both."""
        settings, descriptor, rank = self._settings, writing.descriptor, writing.ranks[0]
        local_rank = rank % self._ranks_per_host
        is_teed = settings.teed.has(local_rank, descriptor)
        is_kept = is_teed or settings.redirected.has(local_rank, descriptor)
        if writing.skipped:
            printer.show(2, self._taggers[2].end_line() + printer.skip_notice(writing))
        if is_kept and self._directory:
            self._append(self._directory / str(rank) / _FILE_NAMES[descriptor], writing.text)
        if (is_teed or not is_kept) and (settings.shown is None or local_rank in settings.shown):
            prefix = string.Template((settings.prefix or _TEE_PREFIX) if is_teed else "")
            tag = prefix.safe_substitute(role_name=self._role, rank=rank, local_rank=local_rank)
            printer.show(descriptor, self._taggers[descriptor].text_of(writing, tag))

    def _append(self, path: Path, text: str) -> None:
        try:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(text)
        except OSError as error:
            printer.show(2, f"mesh: cannot write {path} ({error.strerror}): {text}")
