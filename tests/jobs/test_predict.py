"""`slots`, `predict`, and training that starts from a model or partitions its files."""

import csv
import json
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardwell as sw
from shardwell.data import Reader, find_files
from shardwell_jobs.cli.data import ReaderFlags
from support.shards import Shards, run, wait_for
from support.slots import records

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def day(seed, rows=1000):
    rng = np.random.default_rng(seed)
    user, price, tags = (
        rng.integers(30, size=rows),
        rng.random(rows),
        rng.integers(9, size=(rows, 2)),
    )
    logits = 3 * (user % 2 - 0.5) + 3 * (price - 0.5) + 2 * ((tags == 3).any(axis=1) - 0.2)
    return pa.table(
        {
            "id": [f"d{seed}-{n}" for n in range(rows)],
            "click": (rng.logistic(size=rows) < logits).astype(int),
            "User": pa.array(user, mask=user == 4),
            "price": pa.array(price.round(2), mask=rng.random(rows) < 0.1),
            "os": rng.choice(["9.1", "10", "beta", None], rows).tolist(),
            "tags": [f"{a}^{b}" for a, b in tags],
            "new": user % 3 == 0,
        }
    )


FLAGS = ["--categorical=os", "--list=tags=^", "--batch=64"]


def write(table, path):
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(table, path)
    return path


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def failure(*arguments):
    done = run(*arguments, check=False)
    assert done.returncode and "Traceback" not in done.stderr
    return " ".join(done.stderr.replace("│", "").split())


def auc(scores, labels):
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    return np.mean(gaps > 0) + np.mean(gaps == 0) / 2


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Shards(2, store) as shards:
        yield SimpleNamespace(url=shards.url, store=store, flag=f"--url={shards.url}")


@pytest.fixture(scope="module", params=["csv", "parquet"])
def model(request, cluster, tmp_path_factory):
    data = write(day(0), tmp_path_factory.mktemp("data") / f"day0.{request.param}")
    name = f"of-{request.param}-{data.parent.name}"
    trained = report("train", cluster.flag, f"--name={name}", "--data", data, *FLAGS)
    stored = ["predict", "--checkpoints", cluster.store, f"--name={name}"]
    return SimpleNamespace(name=name, trained=trained, predict=stored, form=request.param)


@pytest.mark.slow
def test_slots_shows_what_train_does(tmp_path, cluster):
    data = write(day(0, 50), tmp_path / "log.csv")
    shown = run("slots", data, *FLAGS[:2]).stdout
    assert shown in run("train", cluster.flag, "--data", data, *FLAGS, "--epochs=1").stderr
    found = report("slots", "--data", data, *FLAGS[:2])
    types = {each["name"]: each["type"] for each in found["slots"]}
    assert (types["click"], types["price"], types["tags"]) == ("label", "amounts", "lists of ids")
    assert list(found["left_out"]) == ["id"] and "left out" in shown
    assert all(each["example"] and repr(each["example"]) in shown for each in found["slots"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("csv", "csv"),
        pytest.param("csv", "parquet", marks=pytest.mark.slow),
        pytest.param("parquet", "csv", marks=pytest.mark.slow),
        pytest.param("parquet", "parquet", marks=pytest.mark.slow),
    ],
    indirect=["model"],
)
def test_the_held_out_rows_give_train_s_auc_in_either_format(model, tmp_path, form):
    held_out, output = day(0).slice(800), tmp_path / f"scores.{form}"
    done = report(*model.predict, write(held_out, tmp_path / f"rows.{form}"), "--output", output)
    assert (done["auc"], done["log_loss"]) == (model.trained["auc"], model.trained["log_loss"])
    written = (pq.read_table if form == "parquet" else pyarrow.csv.read_csv)(output)
    assert written.column_names == ["id", "score"] and written["id"] == held_out["id"]
    scores, labels = np.asarray(written["score"]), np.asarray(held_out["click"])
    assert 0.75 < done["auc"] == pytest.approx(auc(scores, labels), abs=1e-3)
    assert done["log_loss"] == pytest.approx(-np.log(abs(1 - labels - scores)).mean(), 1e-4)


@pytest.mark.slow
def test_a_row_s_score_does_not_depend_on_its_file(model, cluster, tmp_path):
    """Alone, these rows would have other types: their prices are whole, and `os` has no word."""
    rows = day(1, 300)
    rows = rows.set_column(3, "price", pa.array([1, 0, 1] + [0.5] * 297))
    rows = rows.set_column(4, "os", pa.array(["9.1"] * 3 + ["beta"] * 297))
    run(*model.predict, write(rows, tmp_path / "all.csv"), "--output", tmp_path / "a.parquet")
    few = rows.slice(0, 3).drop_columns("click").append_column("note", pa.array("abc"))
    few = write(few.select(few.column_names[::-1]), tmp_path / "few.csv")
    done = run(
        "predict", cluster.flag, f"--name={model.name}", few, "--output", tmp_path / "b.parquet"
    )
    assert pq.read_table(tmp_path / "b.parquet") == pq.read_table(tmp_path / "a.parquet")[:3]
    assert "auc" not in done.stdout and "trained without them: note" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
def test_bad_input_leaves_the_output_alone(model, cluster, tmp_path):
    (output := tmp_path / "scores.csv").write_text("old")
    good = write(day(1, 9), tmp_path / "good.csv")
    short = write(day(1, 9).drop_columns("price"), tmp_path / "short.parquet")
    (bad := tmp_path / "bad.csv").write_text(good.read_text() + "x,1,2,cheap,a,1,true\n")
    for arguments, cause in [
        ([good, bad], "bad.csv, line 11: price is 'cheap'"),
        ([short], "no column 'price', which the model has (--ignore"),
        ([good, "--name=absent"], "no checkpoint 'absent'"),
        ([good, "--id=line"], "no column 'line'"),
        ([good, "--output", good], "is one of the files"),
        ([good, "--output=scores.xlsx"], ".csv or a .parquet"),
        ([good, cluster.flag], "not both"),
    ]:
        assert cause in failure(*model.predict, "--output", output, *arguments)
    assert output.read_text() == "old" and len(list(tmp_path.iterdir())) == 4
    assert report(*model.predict, short, "--ignore=price")["examples"] == 9


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
def test_ids_stay_text_and_rows_may_lack_a_label(model, tmp_path):
    ids = ["=1+1", "@a", "-2+3", "-5", "007", 'a,"b"\nc', "", "é", "1.0"]
    rows = day(1, 9).set_column(0, "id", pa.array(ids))
    data = write(rows.set_column(1, "click", pa.array([1, 0] + [None] * 7)), tmp_path / "rows.csv")

    def written(*flags):
        done = run(*model.predict, data, "--output", tmp_path / "scores.csv", *flags)
        with (tmp_path / "scores.csv").open(newline="") as file:
            return [row["id"] for row in csv.DictReader(file)], done

    found, done = written()
    assert found == [f"'{each}" for each in ids[:3]] + ids[3:]
    assert "3 ids start as a formula" in done.stderr and "1 ids are digits" in done.stderr
    assert "on 2 rows with labels" in done.stdout and "log_loss" in done.stdout
    assert written("--spreadsheet")[0] == [f"'{each}" for each in ids]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
def test_a_read_only_cluster_scores_with_what_it_serves(model, cluster, tmp_path):
    data = write(day(0).slice(800), tmp_path / "rows.csv")
    with sw.connect_sync(cluster.url) as ps:
        ps.save("release", tables=[f"{model.name}.embeddings", f"{model.name}.dense"])
        ps.publish("release")
    with Shards(1, cluster.store, ["--read-only", "--channel=prod"]) as serving:
        with sw.connect_sync(serving.url) as ps:
            wait_for(ps.tables)
        assert report("predict", "--url", serving.url, data)["auc"] == model.trained["auc"]
    stored = report("predict", "--checkpoints", cluster.store, "--name=release", data)
    assert stored["auc"] == model.trained["auc"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
def test_training_starts_from_yesterday_s_model(model, cluster, tmp_path):
    today = day(1, 40).set_column(3, "price", pa.array([1] * 40))  # alone, it would be ids
    files = ["--data", write(today, tmp_path / "today.csv")]
    files += ["--test", tested := write(day(2), tmp_path / "test.csv")]
    before = report(*model.predict, tested)["auc"]
    command = ["train", cluster.flag, *files, "--epochs=1", f"--from={model.name}", "--name=next"]
    assert report(*command, "--lr=1e-9")["auc"] == pytest.approx(before, abs=1e-4)
    after = report(*command, "--replace")
    assert after["examples"] == 1040 and before != after["auc"] == pytest.approx(before, abs=0.02)
    assert report("predict", cluster.flag, "--name=next", tested)["auc"] == after["auc"]
    assert report(*command, "--resume")["digests"] == after["digests"]
    assert report(*model.predict, tested)["auc"] == before
    for flag, cause in [
        ("--factors=4", "had factors 8, not 4"),
        ("--categorical=price", "reads price in another way"),
        ("--mode=geo", "without --mode geo"),
        (f"--data={tested}", "both --data and --test"),
    ]:
        assert cause in failure(*command, "--replace", flag)


@pytest.mark.slow
def test_a_model_keeps_what_a_later_run_changed(model, cluster, tmp_path):
    today = day(1, 200)
    today = today.append_column("buy", pa.array(1 - np.asarray(today["click"])))
    data = write(today, tmp_path / f"today.{model.form}")
    train = ["train", cluster.flag, "--data", data, "--epochs=1"]
    flags = [f"--name=changed-{model.form}", "--lr=0.01", "--label=buy", "--ignore=user"]
    changed = report(*train, f"--from={model.name}", *flags)
    held_out = write(today.slice(160), tmp_path / "held.csv")
    done = run("predict", cluster.flag, f"--name=changed-{model.form}", held_out, "--json")
    assert json.loads(done.stdout)["auc"] == changed["auc"] < 0.5
    assert "warning" not in done.stderr
    kept = report(*train, f"--from=changed-{model.form}", f"--name=kept-{model.form}")
    repeated = report(
        *train,
        f"--from=changed-{model.form}",
        f"--name=repeated-{model.form}",
        "--lr=0.01",
        "--label=buy",
    )
    assert kept["digests"] == repeated["digests"]
    assert "reads price in another way" in failure(
        *train, f"--from=changed-{model.form}", "--label=price"
    )


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_every_file_after_the_test_flag_is_held_out(cluster, tmp_path, joined):
    a, b, c, d = (write(day(n, 10 * n), tmp_path / f"{n}.csv") for n in range(1, 5))
    tested = [f"--test={c}", d] if joined else ["--test", c, d]
    done = run("train", "--data", a, b, *tested, cluster.flag, *FLAGS, "--epochs=1")
    assert "100 examples" in done.stderr and "70 held out" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
@pytest.mark.parametrize("first", ["a", '"a\nb"'])
def test_predict_names_unknown_ids_and_refuses_to_misalign_scores(model, tmp_path, first):
    rows = f"user,price,os,tags,new\n{first},0.5,10,1,TRUE\n,,,,\n\nu2,0.5,beta,2,False\n"
    (tmp_path / "rows.csv").write_text(rows)
    predict = [*model.predict, tmp_path / "rows.csv", "--output", output := tmp_path / "out.csv"]
    assert "1 rows have only empty cells" in failure(*predict)
    assert not output.exists()  # its second score would be beside the wrong row
    notes = run(*predict, "--id=new").stderr
    assert pyarrow.csv.read_csv(output)["new"].to_pylist() == [True, False]
    (unknown,) = (line for line in notes.splitlines() if "knows no id" in line)
    assert "user (such as" in unknown and unknown.count("such as") == 1


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
@pytest.mark.parametrize(
    ("lines", "is_footer"),
    [
        ("u1,0.5,10,1,TRUE\nTotal: 1 rows\n\n", True),
        ("u1,0.5,10,1,TRUE\n(1 row),,,,", True),
        ("u1,0.5,10,1,TRUE\nu2\n", False),
        ("u1,0.5,10,1,TRUE\nAda King,0.5\n", False),
        ("Grace Hopper,0.5,10,1,TRUE\nAda King\n", False),
    ],
)
def test_predict_names_a_last_line_that_looks_like_a_footer(model, tmp_path, lines, is_footer):
    (tmp_path / "rows.csv").write_text(f"user,price,os,tags,new\n{lines}")
    done = run(*model.predict, tmp_path / "rows.csv", "--json")
    assert json.loads(done.stdout)["examples"] == 2
    assert ("rows.csv, line 3" in done.stderr and "footer" in done.stderr) == is_footer


@pytest.mark.slow
@pytest.mark.parametrize("model", ["csv"], indirect=True)
def test_trainers_parse_only_their_share_and_agree_on_types(model, cluster, tmp_path):
    whole = day(0).set_column(3, "price", pa.array([1.0] * 750 + [0.5] * 250))
    (folder := tmp_path / "parts").mkdir()
    for part in range(4):
        write(whole.slice(250 * part, 250), folder / f"{part}.csv")
    flags = [cluster.flag, "--data", folder, *FLAGS, "--trainers=2", "--name=shared"]
    spy = """
import sys
from shardwell.data import delimited
from shardwell_server.cli.main import main
from shardwell_jobs.training.job import TrainJob
read, TrainJob.verify_reload = delimited.read_rows, lambda *_: __import__("asyncio").sleep(0)
def noting(path, *rest):
    print("parsed", path.name, file=sys.stderr)
    return read(path, *rest)
delimited.read_rows = noting
main()
"""
    done = run("train", "--json", "--save-steps=3", *flags, code=spy)
    parsed = {line for line in done.stderr.splitlines() if line.startswith("parsed")}
    assert len(parsed) == 2 and "amounts" in done.stderr
    shared, held_out = json.loads(done.stdout), write(whole.slice(800), tmp_path / "rest.csv")
    assert (shared["examples"], shared["positives"]) == (1000, model.trained["positives"])
    assert report("predict", cluster.flag, "--name=shared", held_out)["auc"] == shared["auc"]
    alone = report("train", *flags[:-2])
    assert shared["auc"] == pytest.approx(alone["auc"], abs=0.01)


@pytest.mark.slow
def test_shared_files_resume_and_a_bad_one_stops_all(cluster, tmp_path):
    for part, rows in enumerate([300, 200, 250, 240]):
        write(day(part, rows), tmp_path / f"{part}.parquet")
    flags = ["train", cluster.flag, "--data", tmp_path, *FLAGS, "--trainers=3", "--epochs=2"]
    unbroken = report(*flags)
    dying = """
import os
from shardwell_server.cli.main import main
from shardwell_jobs.training.job import TrainJob
save = TrainJob._save
async def save_and_die(self, communicator, trainer):
    await save(self, communicator, trainer)
    if all(trainer.position):
        os._exit(1)
TrainJob._save = save_and_die
main()
"""
    run(*flags, "--name=cut", "--save-steps=5", code=dying, check=False)
    done = run(*flags, "--name=cut", "--resume", "--json")
    assert "after 1 epochs and 128" in done.stderr
    assert json.loads(done.stdout)["digests"] == unbroken["digests"]
    write(day(3, 240).set_column(1, "click", pa.array([2] * 240)), tmp_path / "3.parquet")
    assert failure(*flags).endswith("3.parquet, line 1: click is '2', not 0 or 1")


def read(path, content, model=None):
    path.write_text(content) if isinstance(content, str) else pq.write_table(content, path)
    log = Reader(path, schema=model, scoring=model is not None)
    return log.schema, records(log.read(log.files[0], log.slots))


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
@pytest.mark.parametrize(
    "texts",
    [
        ["2024-01-10", "2030-10-20"],
        ["2024-01-10 00:00:00", "2024-01-10 12:30:00"],
        ["2024-01-10T00:00:00", "2024-01-10T12:30:10"],
        ["2024-01-10 00:00", "2024-01-10 12:30"],
    ],
)
def test_times_in_parquet_are_the_ids_that_they_were_in_a_table(tmp_path, unit, texts):
    model, expected = read(tmp_path / "log", "label,at\n" + "".join(f"1,{n}\n" for n in texts))
    times = pa.array(map(datetime.fromisoformat, texts), pa.timestamp(unit))
    assert read(tmp_path / "log", pa.table({"label": [1, 1], "at": times}), model)[1] == expected


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_model_of_ratings_scores_either_format(tmp_path, form):
    ratings = pa.table({"userId": [1, 2], "movieId": [31, 50], "rating": [4.5, 2.0]})
    contents = {"csv": "user_id,item_id,rating\n1,31,4.5\n2,50,2\n", "parquet": ratings}
    model, expected = read(tmp_path / "log", contents[form])
    assert [row["rating"] for row in expected] == [[1], [0]]
    for content in contents.values():
        assert read(tmp_path / "log", content, model)[1] == expected


@pytest.mark.parametrize(
    "content", ["label,u\n1,7\n", "1 3:1\n", pa.table({"label": [1], "u": [7]})]
)
def test_a_model_finds_its_partition_column_above_a_file(tmp_path, content):
    (folder := tmp_path / "site=news").mkdir()
    read(folder / "log", content)
    (row,) = read(folder / "log", content, Reader(tmp_path).schema)[1]
    assert row["site"] == [sw.hash_ids("site", "news")]


def test_a_header_is_not_scored_by_a_model_that_had_none(tmp_path):
    model, _ = read(tmp_path / "log", "1,7,Rome\n0,8,Oslo\n")
    with pytest.raises(sw.InvalidInputError, match="line 1: it looks like a header"):
        read(tmp_path / "log", "user,city\n7,Rome\n8,Oslo\n", model)
    marked = [f"{mark},Rome\n8,Oslo\n" for mark in ("NA", r"\N", "#N/A", "<NA>", "-nan")]
    for rows in (*marked, "fa3,Rome\n8,Oslo\n", "guest,Rome\nguest,Oslo\n"):
        assert len(read(tmp_path / "log", rows, model)[1]) == 2
    model, _ = read(tmp_path / "log", "1,7,Rome\n0,guest,Oslo\n")
    assert len(read(tmp_path / "log", "guest,Rome\n8,Oslo\n", model)[1]) == 2


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("click,buy,u\n1,0,7\n0,1,8\n", {}),
        (pa.table({"click": [1, 0], "buy": [0, 1], "u": [7, 8]}), {}),
        ("click:1 buy:0 u:7\nclick:0 buy:1 u:8\n", {}),
        ("1 1 1 0 1 7\n1 0 1 1 1 8\n", {"slots": "click,buy,u"}),
    ],
    ids=["table", "parquet", "slot:value", "multislot"],
)
def test_a_column_that_was_ignored_can_become_the_label(tmp_path, content, flags):
    path = tmp_path / "log"
    path.write_text(content) if isinstance(content, str) else pq.write_table(content, path)
    (first := ReaderFlags(ignore=["buy"], **flags).open(find_files(path))).infer()
    later = ReaderFlags(label="buy").open(find_files(path), first.schema)
    for rows in (records(later.read(path, later.slots)), read(path, content, later.schema)[1]):
        assert [row["buy"] for row in rows] == [[0], [1]]


CRITEO = "".join(f"{n % 2}\t" + "3\t" * 13 + "\t".join(["68fd1e64"] * 26) + "\n" for n in range(3))


@pytest.mark.parametrize(
    ("labelled", "unlabelled"),
    [
        (CRITEO, "".join(line[2:] + "\n" for line in CRITEO.splitlines())),
        ("7\t8\t5\t881250949\n9\t8\t2\t881250949\n", "7\t8\n9\t8\n"),
        ("7\t8\t5\t881250949\n9\t8\t2\t881250949\n", "movieId,userId\n8,7\n8,9\n"),
        ("1,2.5,a\n0,3,b\n", "2.5,a\n3,b\n"),
        ("Clicks,,\n1,2.5,a\n0,3,b\n", "2.5,a\n3,b\n"),
        ("y:0 a:5 a:6 x:0.5\ny:1 x:2\n", "a:5 a:6 x:0.5\nx:2\n"),
        ("1 0 2 11 12 1 0.5\n1 1 1 7 1 2.5\n", "2 11 12 1 0.5\n1 7 1 2.5\n"),
        ("1 3:1 10:0.5\n0 4:2\n", "3:1 10:0.5\n4:2\n"),
        ("0 0:3:1 2:10:0.5\n1 2:4:2\n", "0:3:1 2:10:0.5\n2:4:2\n"),
        ("label,x\n1,a\n0,b\n", "x\na\nb\n"),
    ],
    ids=lambda value: value[:9],
)
def test_every_format_is_read_without_its_labels(tmp_path, labelled, unlabelled):
    model, expected = read(path := tmp_path / "log", labelled)
    assert read(path, labelled, model)[1] == expected
    assert read(path, unlabelled, model)[1] == [row | {model.label: []} for row in expected]
