"""Finds a data set's files, and the partition columns in their folders' names."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from shardwell.data.files import CODECS, bad_data, file_errors
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.paths import expand_home

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Files = dict[Path, Path]  # each with the folder below which its partitions are named
_HIDDEN = re.compile(r"\..*|_[^=]*|.*\.(crc|_COPYING_)")
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*(\.crc|\._COPYING_|\$folder\$)"
)
_SCRATCH = re.compile(r"_temporary|_spark_metadata|\.ipynb_checkpoints|\.(hive|spark)-staging.*")
_COPY_SUFFIXES = *CODECS, "~", ".bak", ".old", ".orig", ".tmp"
_SIDE_FILE = re.compile(
    r"(?i)(readme|license|_file_list)(\.txt|\.rst)?|thumbs\.db|.*manifest"
    r"|.*\.(pbtxt|ya?ml|md|ini|md5|sha\d+|metadata)|(?!part[-_.]\d|data_\d).*\.json"
)
_PART = r'part-[^/"]+'
_TABLE_LOGS = {
    "Delta Lake": "_delta_log",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "Hive ACID": f"delta_{'[0-9]' * 7}*_[0-9]*",
    "Paimon": "snapshot/snapshot-[0-9]*",
}
_TABLE_FILES = {  # for a table whose log is elsewhere, or was left out of a copy
    "DuckLake": re.compile(r"ducklake-[-0-9a-f]{36}"),
    "Iceberg": re.compile(r"\d{5}-\d+-[-0-9a-f]{36}.*\.parquet"),
    "Hudi": re.compile(r"[-0-9a-f]{36}.*_\d+-\d+-\d+_\d{14,17}\.parquet"),
}
_HAS_DELETED_ROWS = (
    "it is a table in the {0} format, whose files also hold deleted rows. "
    "Read it with a library for {0}, and save its rows as Parquet elsewhere"
)


def find_files(paths: Paths) -> Files:
    """Expand files, folders and globs into data files, each once. A folder's are sorted by name."""
    found: dict[Path, tuple[Path, Path]] = {}
    for path in _without_scratch([paths] if isinstance(paths, str | os.PathLike) else paths):
        matches, root = [path], path if path.is_dir() else path.parent
        if not path.exists():
            if re.match(r"\w{2,}:/", str(path)):
                raise bad_data(path, None, "only local files are read: copy or mount it first")
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            matches = [m for m in matches if not any(map(is_hidden, {*m.parts} - {*path.parts}))]
            root = next(folder for folder in path.parents if not glob.has_magic(str(folder)))
        _refuse_table_formats(filter(Path.is_dir, matches))
        if not (files := [file for match in matches for file in _files_under(match)]):
            raise bad_data(path, None, "it holds no files" if matches else "there is no such file")
        for file in files:
            first, _ = found.setdefault(real := file.resolve(), (file, root))
            if str(file).count("=") > str(first).count("="):  # a link such as `latest` came first
                del found[real]
                found[real] = file, root
    if not found:
        raise InvalidInputError("no file was given, or only a job's unfinished output")
    # A partition, a glob or a list of files may lead into a table from below its log.
    parts = [file for file, _ in found.values() if file.suffix in (".parquet", ".orc", ".avro", "")]
    folders = {form.parent for part in parts for form in (part.absolute(), part.resolve())}
    _refuse_table_formats({above for f in folders for above in (f, *f.resolve().parents)})
    for name, pattern in _TABLE_FILES.items():
        if part := next((file for file in found if pattern.match(file.name)), None):
            raise bad_data(part.parent, None, _HAS_DELETED_ROWS.format(name))
    data = _without_side_files(dict(found.values()))
    _refuse_uncommitted([file for file in found if found[file][0] in data])
    _refuse_copies(data)
    return data


def is_hidden(name: str) -> bool:
    """Return whether Hadoop's convention hides this file or folder from a listing."""
    return _HIDDEN.fullmatch(name) is not None


def partitions(folder: Path) -> dict[str, str | None]:
    """Return the columns in a path such as `day=3/country=NO`, as Hive and Spark write it."""
    if not (levels := {unquote(p.partition("=")[0]): p for p in folder.parts if "=" in p[1:]}):
        return {}
    import pyarrow.dataset as ds  # slow to import

    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(levels, pa.string())))
    with file_errors(folder, pa.ArrowException):
        values = ds.get_partition_keys(hive.parse("/".join([*levels.values(), ""])))
    return {name: values.get(name) for name in levels}


def is_integer(partition_value: str) -> bool:
    is_number = re.fullmatch(r"-?[0-9]{1,20}", partition_value) is not None
    return is_number and -(2**63) <= int(partition_value) < 2**64


def _without_scratch(given: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Drop the unfinished output that a shell's `*` or `Path.rglob` lists among other paths."""
    paths = [expand_home(path) for path in given if not _SCRATCH.fullmatch(Path(path).name)]
    return [path for path in paths if not any(map(_SCRATCH.fullmatch, path.parts))] or paths


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    import pyarrow.dataset as ds  # slow to import

    folder = path.resolve()
    with file_errors(path, pa.ArrowException):
        # With a schema, pyarrow opens no file, so they may have any format.
        listed = ds.dataset(folder, pa.schema([]), ignore_prefixes=[".", "_temporary"]).files
        # It skips a broken link, which would lose that file's rows in silence.
        listed += [link for link in folder.rglob("[!._]*") if not link.exists()]
    names = sorted(Path(file).relative_to(folder) for file in listed)
    return [path / name for name in names if not any(map(is_hidden, name.parts))]


def _without_side_files(files: Files) -> Files:
    """Drop what writers leave beside their data, unless there is nothing else."""
    named = {path: root for path, root in files.items() if not _MARKER.fullmatch(path.name)}
    data = {path: root for path, root in named.items() if not _SIDE_FILE.fullmatch(path.name)}
    if data and (skipped := sorted({path.name for path in named if path not in data})):
        logging.getLogger("shardwell").warning("skipped as not data: %s", ", ".join(skipped[:10]))
    return data or named or files


def _refuse_table_formats(folders: Iterable[Path]) -> None:
    for folder in sorted(folders):
        for name, log in _TABLE_LOGS.items():
            if glob.glob(log, root_dir=folder):  # noqa: PTH207
                raise bad_data(folder, None, _HAS_DELETED_ROWS.format(name))


def _refuse_copies(files: Files) -> None:
    """Raise for a backup or a compressed copy beside its original, whose rows would come twice."""
    names = set(map(str, files))
    for name in sorted(name for name in names if name.endswith(_COPY_SUFFIXES)):
        if (original := name[:-1] if name[-1] == "~" else name.rpartition(".")[0]) in names:
            cause = f"it looks like a copy of {original}: remove one, or give a glob that skips it"
            raise bad_data(Path(name), None, cause)


def _refuse_uncommitted(files: list[Path]) -> None:
    """Raise for a part that Spark would skip, as a log of its streams or of Databricks says."""
    parts_under = defaultdict[Path, list[Path]](list)
    for file, folder in ((f, up) for f in files if f.name.startswith("part-") for up in f.parents):
        parts_under[folder].append(file)
    for folder, parts in parts_under.items():
        streamed = [*folder.glob("_spark_metadata/[0-9]*")]
        if not (logs := [*streamed, *folder.glob("_started_*"), *folder.glob("_committed_*")]):
            continue
        with file_errors(folder):
            text = "".join(log.read_text("utf-8", "replace") for log in logs)
        listed = set(re.findall(_PART, text))
        removed = set(re.findall(_PART, "".join(re.findall(r'"removed": ?\[[^]]*', text))))
        started = {log.name.removeprefix("_started_") for log in logs}
        failed = {f"-tid-{n}-" for n in started if not (folder / f"_committed_{n}").exists()}
        for file in parts:
            is_unlisted = bool(streamed) or any(job in file.name for job in failed)
            if file.name in removed or (is_unlisted and file.name not in listed):
                cause = "by Spark's commit log, it was replaced or never committed: move it away"
                raise bad_data(file, None, cause)
