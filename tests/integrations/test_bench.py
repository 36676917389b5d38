from tests.support import ROOT, command, needs_root


@needs_root
def test_bench_compares_with_podman_and_swe_rex_and_draws(tmp_path):
    files, picture = ROOT / ".venv/debian.tar", tmp_path / "bench.png"
    result = command("bench", "steps", "--quick", "--podman-files", files, "--plot", picture)
    assert result.returncode == 0, result.stderr
    assert "step echo: podman ÷ ours" in result.stdout
    assert "step echo: SWE-ReX ÷ ours" in result.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")
