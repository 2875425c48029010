"""Names and limits in api_key_file."""

from hashlib import sha256

import pytest
from starlette.datastructures import Headers
from starlette.testclient import TestClient

from glm_ray.api.http import keys
from glm_ray.api.http.key_file import KeyTerms, read_key_file
from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError, RequestError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys"


def api_keys(path):
    return ApiKeys(Settings(model="m", api_key_file=str(path)))


def test_a_file_without_fields_gives_its_lines_as_keys(path):
    lines = ["a pass phrase", "b name=ci", "c==", "d#: name=e", "f # name=CI jobs", "g #: for the CI", "c==", "#: h"]
    path.write_text("\n".join(lines))
    file = read_key_file(path).without_errors()
    expected = [b"a pass phrase", b"b name=ci", b"c==", b"d#: name=e", b"f", b"g"]
    assert file.keys == dict.fromkeys(expected, KeyTerms("unnamed", None, None))
    assert [warning.split()[2] for warning in file.warnings] == ["2", "4", "5"]


@pytest.mark.parametrize(
    "text",
    [
        "sk-1 #: name=josé max_requests=8 best_priority=-1\n",
        "\ufeffsk-1\t#:best_priority = -1, max_requests=+8,\u00a0name='josé'  # since May, name=x\r\n",
        "sk-1 # since May #: name=josé max_requests=8 best_priority=-1",
        "# sk-0 #: name=old\nsk-1 #: name=josé max_requests=8 best_priority=-1",
    ],
)
def test_fields_as_people_type_them(path, text):
    path.write_bytes(text.encode())
    assert read_key_file(path) == ({b"sk-1": KeyTerms("josé", 8, -1)}, {}, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("name=ci max_request=8", "the only fields are name, max_requests, best_priority"),
        ("name=CI jobs", "a value has no spaces"),
        ("name=ci sk-secret", "the only fields"),
        ("max_requests=8", "needs a name"),
        ('name=a"b', "needs a name"),
        ("name=unnamed", "needs a name"),
        ("name=sk-secret", "must not be the key"),
        ("name=ci name=bob", "name is given twice"),
        ("name=ci max_requests=0", "at least 1"),
        ("name=ci best_priority=sk-secret", "best_priority must be a whole number"),
        (f"name=ci best_priority={2**63}", "best_priority must be a whole number"),
    ],
)
def test_a_bad_field_stops_the_start_and_no_key_is_quoted(path, fields, cause):
    path.write_text(f"other\nsk-secret #: {fields}")
    with pytest.raises(DeploymentError, match=f"line 2 of .*{cause}") as raised:
        api_keys(path)
    assert "sk-secret" not in str(raised.value)


def test_a_key_has_one_set_of_fields(path):
    path.write_text("one #: name=ci max_requests=1\none")
    with pytest.raises(DeploymentError, match=r"line 2 .* an earlier line has the same key"):
        api_keys(path)


def test_a_slip_while_serving_changes_only_its_own_line_and_is_reported_once(path, monkeypatch):
    warnings = []
    monkeypatch.setattr(keys, "_REREAD_PERIOD_S", 0)
    monkeypatch.setattr(keys.logger, "warning", lambda _, text: warnings.append(text))
    path.write_text("one #: name=ci max_requests=2\ntwo\nthree")
    known = api_keys(path)
    path.write_text("one #: name=ci max_requests=many\ntwo #: name=bob\nfour #: name=cy max=1")

    def terms(key):
        return known.terms(known.check(Headers({"x-api-key": key})))

    assert [terms("one"), terms("two")] == [KeyTerms("ci", 2), KeyTerms("bob")]
    for key in ("three", "four"):
        with pytest.raises(RequestError):
            terms(key)
    assert [warning.split()[2] for warning in warnings] == ["1", "3"]


def test_a_key_in_both_sources_has_the_files_limits(path, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "one,two")
    path.write_text("one #: name=ci max_requests=2")
    terms = [api_keys(path).terms(sha256(key).digest()) for key in (b"one", b"two")]
    assert terms == [KeyTerms("ci", 2), KeyTerms("unnamed")]


@pytest.mark.parametrize(
    ("key", "fields", "priority"),
    [("batch", {}, 5), ("batch", {"priority": -9}, 5), ("batch", {"priority": 7}, 7), ("free", {"priority": -9}, -9)],
)
def test_no_request_beats_its_keys_best_priority(api, path, key, fields, priority):
    path.write_text("batch #: name=nightly best_priority=5\nfree #: name=ci")
    http = TestClient(create_app(api.model, api.client, None, api_keys(path)), headers={"x-api-key": key})
    assert http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1} | fields).is_success
    assert api.last_request.priority == priority


def test_a_limit_holds_for_every_key_of_its_name_and_other_fields_are_a_comment(tmp_path):
    lines = ["a #: name=ci #: max_requests=2", "b #: name=ci", "c #: name=ci max_requests=5", "d #: owner=bo"]
    (path := tmp_path / "keys").write_text("\n".join(lines))
    file = read_key_file(path).without_errors()
    assert [terms.max_requests for terms in file.keys.values()] == [2, 2, 2, None]
    assert len(file.warnings) == 1 and "line 4" in file.warnings[0]
