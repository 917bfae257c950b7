import pytest

from evodefense import Settings


@pytest.mark.parametrize(
    "bad", [{"threshold": 11}, {"threshold": float("nan")}, {"max_rounds": 0}, {"x": 1}]
)
def test_validated(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Settings(**bad)


def test_frozen():
    with pytest.raises(ValueError, match="frozen"):
        Settings().threshold = 2


def test_arguments_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    path = tmp_path / "e.toml"
    path.write_text(
        '\ufeffpreset = "paper"\nretries = 1\nthreshold = 5\ntimeout = 5\n[policy]\ntext = "No."'
    )
    monkeypatch.setenv("EVODEFENSE_THRESHOLD", "6")
    monkeypatch.setenv("EVODEFENSE_TIMEOUT", "6")
    found = Settings.from_toml(path, timeout=7)
    assert (found.retries, found.threshold, found.timeout) == (1, 6, 7)
    assert (found.policy.text, found.max_rounds) == ("No.", 1)
