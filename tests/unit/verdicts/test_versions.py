"""A model's version changes when its file does."""

from otel_infer._runtimes import versions


def test_a_file_and_its_bytes_have_one_version_which_any_byte_changes(tmp_path):
    (path := tmp_path / "m").write_bytes(content := bytes(200_000))
    assert versions.of_files(path, tmp_path / "absent") == versions.of_bytes(content)
    assert versions.of_bytes(content) != versions.of_bytes(content[:-1] + b"\1")


def test_weights_beside_the_file_count(tmp_path):
    files = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    for file in files:
        file.write_bytes(b"1")
    before = versions.of_files(*files)
    files[1].write_bytes(b"22")
    assert versions.of_files(*files) != before


def test_a_file_that_has_gone_has_no_version(tmp_path):
    assert versions.of_files(tmp_path / "absent") is None


def test_only_part_of_a_huge_model_is_read(monkeypatch):
    monkeypatch.setattr(versions, "_MAX_BLOCKS", 4)
    read = []
    list(versions._blocks(2**30, read.append))
    assert read == [0, 2**28, 2**29, 3 * 2**28]
