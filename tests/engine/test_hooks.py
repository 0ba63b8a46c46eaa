"""When the server's hooks run."""

from dataclasses import dataclass

from fixtures import MLP, blobs, train

from unalike.parts import Method, Part


def test_a_round_is_prepared_after_the_start_and_before_clients_are_chosen():
    calls = []

    @dataclass(frozen=True, kw_only=True)
    class Noting(Part):
        def start(self, server):
            calls.append("start")

        def prepare(self, server):
            calls.append(f"prepare {server.round}")

        def select(self, server, available, count):
            calls.append("select")
            return available

    train(blobs(), Method(Noting()), model=MLP, rounds=2)
    assert calls == ["start", "prepare 1", "select", "prepare 2", "select"]
