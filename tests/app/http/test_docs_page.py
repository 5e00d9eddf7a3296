"""`/docs` shows the public routes, and its examples work as a reader would send them."""

import re
from urllib.parse import urljoin

import pytest

import shardwell as sw
from support.shards import ROOT, Shards, http


def in_the_page_s_order(document):
    operations = [
        (method.upper(), path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    tags = [each["name"] for each in document["tags"]]
    return sorted(
        operations, key=lambda each: [*tags, each[2]["tags"][0]].index(each[2]["tags"][0])
    )


@pytest.mark.parametrize("shard", [0, 1])
def test_the_examples_work_from_top_to_bottom_and_touch_nothing_else(tmp_path, shard):
    with Shards(2, tmp_path) as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(sw.SparseSpec("real", 1)).set([0, 1], [[1], [2]])
        ps.save("real")
        url, before = shards.urls[shard], (ps.tables(), ps.table("real").digest())
        assert "openapi.json" in http.get(f"{url}/docs").text
        for method, path, operation in in_the_page_s_order(http.get(f"{url}/openapi.json").json()):
            parameters = operation.get("parameters", [])
            names = {each["name"]: each["example"] for each in parameters if each["in"] == "path"}
            bodies = [None]
            if "requestBody" in operation:
                examples = operation["requestBody"]["content"]["application/json"]["examples"]
                bodies = [each["value"] for each in examples.values()]
            for body in bodies:
                answer = http.request(method, url + path.format(**names), json=body)
                if path == "/v1/resize/cancel":
                    assert "no resize is under way" in answer.json()["detail"]
                else:
                    assert answer.status_code == 200, (method, path, answer.text)
        assert (ps.tables(), ps.table("real").digest()) == before
        assert ps.checkpoints()[0].name == "real" and ps.releases() == []


def test_it_shows_only_routes_that_the_manual_has_and_lacks_no_schema(clusters):
    answer, manual = (
        http.get(f"{clusters[1].url}/openapi.json"),
        (ROOT / "docs/wire.md").read_text(),
    )
    document = answer.json()
    for path in document["paths"]:
        assert "/v1/shard/" not in path and "/groups/" not in path
        assert re.sub(r".*(/\w+)(/\{\w+\})?$", r"\1", path) in manual
    named = set(re.findall(r"#/components/schemas/(\w+)", answer.text))
    assert named == document["components"]["schemas"].keys()


def test_the_page_loads_everything_from_the_shard(either_server):
    url = either_server[1].url
    page = http.get(f"{url}/docs")
    linked = set(re.findall(r'(?:src|href|data-url)="([^"]*)"', page.text)) - {"data:,"}
    assert len(linked) == 4 and "//" not in page.text
    loaded = {link: http.get(urljoin(f"{url}/docs", link)).raise_for_status() for link in linked}
    assert "SwaggerUIBundle" in loaded["docs/swagger-ui-bundle.js"].text
    assert loaded["docs/swagger-ui.css"].headers["content-type"].startswith("text/css")
    policy = dict(
        rule.split(None, 1) for rule in page.headers["content-security-policy"].split(";")
    )
    assert (policy["default-src"], policy["script-src"]) == ("'none'", "'self'")
    assert set(" ".join(policy.values()).split()) <= {
        "'none'",
        "'self'",
        "'unsafe-inline'",
        "data:",
    }
    for name in ("redoc.standalone.js", "..%2F__init__.py"):
        assert http.get(f"{url}/docs/{name}").json()["code"] == "not_found"
