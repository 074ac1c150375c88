"""Two real torchrun nodes over loopback, of which one is lost and comes back."""

from benchmarks import two_nodes
from support import processes, ranks
from support.tiny import assert_identical
from truestep.checkpoint import read_weights


def test_a_lost_node_costs_only_the_steps_since_the_last_save(
    tmp_path, capfd, monkeypatch, request
):
    monkeypatch.chdir(request.config.rootpath)
    monkeypatch.setattr("subprocess.Popen", processes.Popen)
    broken = two_nodes.job(tmp_path / "broken", [[], []], "127.0.0.1", lose=True)
    assert "Rank 1 ran steps 21 to 39." in capfd.readouterr().out
    ranks.run(2, two_nodes.train, tmp_path / "unbroken")
    assert_identical(broken, read_weights(tmp_path / "unbroken"))
