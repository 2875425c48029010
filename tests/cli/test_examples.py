from glm_ray.cli import examples
from tests.support.commands import invoke
from tests.support.server import ROOT

SHIPPED = [path.relative_to(ROOT) for path in (ROOT / "deploy.yaml", *(ROOT / "configs").rglob("*")) if path.is_file()]


def test_every_example_is_copied_and_no_file_is_replaced(tmp_path):
    (tmp_path / "deploy.yaml").write_text("mine")
    result = invoke("examples", tmp_path)
    assert result.exit_code == 0 and f"{tmp_path}/deploy.yaml is already there" in result.stdout
    assert (tmp_path / "deploy.yaml").read_text() == "mine" and (tmp_path / "configs/grafana-dashboard.json").exists()
    assert all((tmp_path / name).read_bytes() == (ROOT / name).read_bytes() for name in SHIPPED[1:])


def test_a_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "taken").touch()
    result = invoke("examples", tmp_path / "taken")
    assert result.exit_code == 1 and "Can't write" in result.stderr


def test_an_installation_without_them_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "EXAMPLES", tmp_path / "absent")
    result = invoke("examples", tmp_path)
    assert result.exit_code == 1 and "has no examples" in result.stderr
